"""How a label table is laid out, and the layouts of the public sets."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace

from tfpipe.tables.frames import Frame

FINDINGS = (
    *("Atelectasis", "Cardiomegaly", "Effusion", "Infiltration", "Mass", "Nodule", "Pneumonia"),
    *("Pneumothorax", "Consolidation", "Edema", "Emphysema", "Fibrosis", "Pleural_Thickening"),
    "Hernia",
)
"""The 14 findings of NIH's ChestX-ray14, in the order of its converted labels."""

CHEXPERT = (
    *("Enlarged Cardiomediastinum", "Cardiomegaly", "Lung Opacity", "Airspace Opacity", "Edema"),
    *("Lung Lesion", "Consolidation", "Pneumonia", "Atelectasis", "Pneumothorax", "Fracture"),
    *("Pleural Effusion", "Pleural Other", "Support Devices"),
)
IMAGE_TITLES = (
    *("Image Index", "image", "image name", "file name", "file", "path", "image path"),
    *("image id", "dicom id"),
)
PATIENT_TITLES = ("Patient ID", "patient", "subject id", "subject")
NIH = "NIH"


@dataclass(frozen=True)
class Layout:
    """The fields are `read_labels`'s options. `classes` gives each class's column or finding."""

    name: str = ""
    image_column: str | None = None
    patient_column: str | None = None
    patient_pattern: str | None = None
    split_column: str | None = None
    findings_column: str | None = None
    reader_column: str | None = None
    classes: Mapping[str, str] = field(default_factory=dict)
    merge_rows: bool = False
    blank: str | None = None
    no_patients: bool = False


def is_id(title: str) -> bool:
    """Whether a title names an id: `study_id`, `StudyID` and `id` do, but `fluid` doesn't."""
    words = title.casefold().replace("_", " ").replace("-", " ").split()
    return words[-1:] in (["id"], ["uid"]) or (title.endswith(("ID", "Id")) and not title.isupper())


def completed(given: Layout, frame: Frame) -> Layout:
    """The layout of the public set that `frame` is from, with the user's options applied."""
    preset = _preset(frame)
    if given.findings_column:
        preset = replace(preset, name="" if preset.name == NIH else preset.name, classes={})
    known = {name.casefold(): source for name, source in preset.classes.items()}
    classes = {name: known.get(own.casefold(), own) for name, own in given.classes.items()}
    given = replace(given, classes=classes)
    return replace(preset, **{f.name: v for f in fields(given) if (v := getattr(given, f.name))})


def _preset(frame: Frame) -> Layout:
    def title(*names: str) -> str | None:
        return column.title if (column := frame.find(*names)) else None

    def has(*names: str) -> bool:
        return all(map(title, names))

    if findings := title("Finding Labels", "finding label", "findings"):
        return Layout(NIH, findings_column=findings, classes={name: name for name in FINDINGS})
    if has("dicom_id", "subject_id", "study_id"):
        classes = _chexpert_classes(frame)
        return Layout("MIMIC-CXR", split_column=title("split"), classes=classes, blank="zeros")
    if has("Path", "Enlarged Cardiomediastinum") or has("Path", "Frontal/Lateral", "AP/PA"):
        return Layout("CheXpert", classes=_chexpert_classes(frame), blank="zeros")
    if has("patientId", "Target") and not title(*IMAGE_TITLES):
        return Layout("RSNA", image_column="patientId", classes={"Pneumonia": "Target"})
    if has("image_id", "rad_id") or has("image_id", "class_name", "x_min"):
        findings, readers = title("class_name"), title("rad_id")
        return Layout(
            "VinDr-CXR",
            findings_column=findings,
            reader_column=readers,
            merge_rows=True,
            no_patients=True,
        )
    if has("ImageID", "Projection", "Labels"):
        return Layout("PadChest", findings_column="Labels")
    return Layout()


def _chexpert_classes(frame: Frame) -> dict[str, str]:
    """The CheXpert classes that the table has, in its order."""
    names = {frame.find(name): name for name in CHEXPERT}
    return {names[column]: names[column] for column in frame.columns if column in names}
