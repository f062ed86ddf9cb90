"""The patients in a folder: nnU-Net, BIDS, BraTS, a folder for each case, or plain scans."""

from pathlib import Path

from tfpipe.errors import DataError
from tfpipe.imaging.dicom import series_of
from tfpipe.storage import folders
from tfpipe.volumes.layouts.bids import anatomy_folders, sessions
from tfpipe.volumes.layouts.cases import brats, by_case, grade_folders
from tfpipe.volumes.layouts.channels import from_json, images_folder, images_in, paired, plain
from tfpipe.volumes.layouts.contents import (
    REMEDY,
    SUFFIX,
    Entry,
    dicom_below,
    dicom_in,
    has_sections,
    is_store,
    scan_files,
    stem,
    subfolders,
    volumes_in,
)

__all__ = ["SUFFIX", "Entry", "entries", "from_json", "recognises", "stem"]


@folders.listing_once()
def recognises(folder: Path) -> bool:
    """Whether the folder holds patients, and not one volume or other data. It reads no voxels.

    `entries` may still raise `DataError`, if the patients are incomplete or ambiguous.
    """
    if not folders.is_folder(folder):
        return False
    if (images := images_folder(folder)) and images_in(images):
        return True
    if is_store(folder) or dicom_in(folder) or folders.named_like(folder, "*.tfrec*"):
        return False
    if scan_files(folder):
        return True
    if has_sections(folder):
        return False
    if anatomy_folders(folder) or grade_folders(folder):
        return True
    series = set()
    for inner in subfolders(folder):
        if scan_files(inner) or is_store(inner):
            return True
        if dicom := dicom_below(inner):
            series.add(series_of(dicom))
        elif has_sections(inner) or volumes_in(inner):
            return True
        if len(series) > 1:
            return True
    return False


@folders.listing_once()
def entries(folder: Path) -> list[Entry]:
    """The folder's patients. Raises `DataError` if it fits no layout, or several."""
    if images := images_folder(folder):
        return paired(images, folder / images.name.replace("images", "labels"))
    if not recognises(folder):
        raise DataError(
            f"{folder} holds no patients: it has no images/ or imagesTr/ folder, no scans and no "
            "folders of scans. If it is one scan, give {'P1': {'image': folder}}. "
            "Otherwise give a manifest table."
        )
    if anatomies := anatomy_folders(folder):
        return sessions(folder, anatomies)
    inner = {case: volumes_in(case) for case in subfolders(folder) if not is_store(case)}
    if found := brats(folder, inner):
        return found
    cases = [case for case, volumes in inner.items() if volumes]
    if not cases:
        return plain(folder)
    if loose := scan_files(folder):
        raise DataError(
            f"{folder} holds both scans, such as {loose[0].name}, and folders of scans, such as "
            f"{cases[0].name}, so it isn't clear which are the patients. {REMEDY}"
        )
    return by_case(folder, inner)
