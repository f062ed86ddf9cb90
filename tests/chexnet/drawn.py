"""Images for the tests, in the formats and folders of the public sets."""

import imagecodecs
import numpy as np
import pydicom
from PIL import Image
from pydicom import uid
from pydicom.encaps import encapsulate

from tfpipe import chexnet

NAME, BIRTH = "Quixote^Alonso", "19470929"
_ENCODERS = {
    uid.JPEGBaseline8Bit: lambda a, bits: imagecodecs.jpeg8_encode(a, 100),
    uid.JPEGExtended12Bit: lambda a, bits: imagecodecs.jpeg8_encode(a, 100, bitspersample=12),
    uid.JPEGLosslessSV1: lambda a, bits: imagecodecs.ljpeg_encode(a, bitspersample=bits),
    uid.JPEGLSLossless: lambda a, bits: imagecodecs.jpegls_encode(a),
    uid.JPEG2000Lossless: lambda a, bits: imagecodecs.jpeg2k_encode(
        a, codecformat="j2k", bitspersample=bits, reversible=True
    ),
}


def write_dicom(path, pixels, bits=12, kind="MONOCHROME2", syntax=None, **tags):
    header = pydicom.Dataset()
    header.SOPClassUID, header.SOPInstanceUID = uid.ComputedRadiographyImageStorage, "1.2.3"
    header.PatientName, header.PatientBirthDate = NAME, BIRTH
    header.set_pixel_data(pixels, kind, bits)
    if syntax:
        header.file_meta.TransferSyntaxUID = syntax
        header.PixelData = encapsulate([bytes(_ENCODERS[syntax](pixels, bits))])
        header["PixelData"].VR = "OB"
    for name, value in tags.items():
        setattr(header, name, value)
    header.save_as(path, enforce_file_format=True)
    return path


def draw(folder, names):
    """Each image is one grey, which is its number in `names`."""
    for number, name in enumerate(names):
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        pixels = np.full((16, 16), number, np.uint8)
        if path.suffix in (".png", ".jpg"):
            Image.fromarray(pixels).save(path, quality=100)
        else:
            write_dicom(path, pixels, 8)
    return folder


def stored(data, split="all"):
    """By each image's name: its grey, and its labels by class, with -1 for an ignored one."""
    images = chexnet.load(data, split, global_batch_size=1, shuffle=False)
    classes, found = chexnet.manifest(data)["classes"], {}
    each = images.columns["image/filename"], images.columns["label"], images.batches()
    for name, label, batch in zip(*each, strict=True):
        np.testing.assert_array_equal(batch["label"][0], label)
        labels = dict(zip(classes, np.nan_to_num(label, nan=-1).tolist(), strict=True))
        found[str(name)] = int(batch["image"].max()), labels
    return found
