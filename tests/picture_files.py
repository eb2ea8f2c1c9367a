"""One small picture, in each way that programs save it."""

import base64
import io

import numpy as np
from PIL import ExifTags, Image, ImageCms
from support import ROOT

COLOURS = (200, 30, 30), (30, 160, 60), (40, 60, 200), (255, 255, 255)
SECRET = b"Bergen"  # in the metadata


def flag():
    """A quarter in each colour, so that any turn or mirroring shows."""
    return Image.fromarray(np.array(COLOURS, np.uint8).reshape(2, 2, 3)).resize((96, 64), Image.Resampling.NEAREST)


def corners(image):
    return np.array([image.getpixel((x, y)) for y in (4, image.height - 5) for x in (4, image.width - 5)])


def saved(image, kind, **options):
    image.save(data := io.BytesIO(), kind, **options)
    return data.getvalue()


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def exif(orientation=1):
    tags = Image.Exif()
    tags[ExifTags.Base.Orientation] = orientation
    tags.get_ifd(ExifTags.IFD.GPSInfo)[ExifTags.GPS.GPSMapDatum] = SECRET.decode()
    return tags.tobytes()


def srgb():
    return ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def with_red_and_blue_swapped():
    """In both its channels and its profile, so that it looks the same."""
    profile = srgb().replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")
    return saved(Image.merge("RGB", flag().split()[::-1]), "PNG", icc_profile=profile)


def see_through():
    """Its white quarter is transparent black."""
    (image := flag().convert("RGBA")).paste((0, 0, 0, 0), (48, 32, 96, 64))
    return image


def animated(kind):
    return saved(flag(), kind, save_all=True, append_images=[flag().rotate(180)], lossless=True)


KINDS = {
    "PNG": lambda: saved(flag(), "PNG", exif=exif()),
    "JPEG": lambda: saved(flag(), "JPEG", exif=exif(), progressive=True),
    "sideways JPEG": lambda: saved(flag().rotate(90, expand=True), "JPEG", exif=exif(6)),
    "CMYK": lambda: saved(flag().convert("CMYK"), "JPEG"),
    "WebP": lambda: saved(see_through(), "WEBP", exif=exif()),
    "AVIF": lambda: saved(flag(), "AVIF", exif=exif()),
    # pillow-heif made it of the sideways flag and its EXIF. The decoder that we depend on cannot write.
    "HEIC": (ROOT / "tests/samples/sideways.heic").read_bytes,
    "transparent PNG": lambda: saved(see_through(), "PNG"),
    "palette": lambda: saved(see_through().quantize(4), "PNG"),
    "colour profile": with_red_and_blue_swapped,
    "GIF": lambda: animated("GIF"),
    "animated PNG": lambda: animated("PNG"),
    "animated WebP": lambda: animated("WEBP"),
    "MPO": lambda: animated("MPO"),
}
