"""Makes a `Picture` of a file as people save it. This decodes strangers' bytes, so it belongs in a worker."""

import io
import re
import warnings
from contextlib import suppress
from itertools import product

from PIL import ExifTags, Image, ImageChops, UnidentifiedImageError

from specgui.errors import InputError, TooLargeError
from specgui.text.metadata import bare_jpeg, bare_png
from specgui.text.pictures import Picture

LARGEST_PICTURE = 32 << 20
MOST_PIXELS, LONGEST_SIDE = 64_000_000, 32_000  # a phone's largest usual photo has 50 million
SECONDS = 20  # of processor time, for one picture
MOST_LOSSLESS_PIXELS = 4_000_000  # past this, a PNG of a photo takes seconds to write, and tens of megabytes
JPEG_QUALITY = 92
FORMATS, NAMED = ("PNG", "JPEG", "WEBP", "GIF", "AVIF", "HEIF"), "PNG, JPEG, WebP, GIF, HEIC or AVIF"
SIGNATURE = re.compile(  # a text may start with a GIF's letters, but has no zero byte
    rb"\x89PNG\r\n|\xff\xd8\xff|RIFF....WEBPVP8|GIF8[79]a.{0,999}\0|\0...ftyp(?:he[iv][cxms]|m[is]f1|avi[fs])",
    re.DOTALL,
)
STRIPPERS = {"PNG": bare_png, "JPEG": bare_jpeg, "MPO": bare_jpeg}  # many cameras' JPEGs are MPOs
TURNS = {  # by EXIF's orientation. Pillow's `exif_transpose` also writes the EXIF back, and fails where that is damaged
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
SRGB_TOLERANCE = 2  # of 255: makers' copies of the sRGB profile differ by rounding
NEARLY_WHITE = 240


def require_small(size: int, name: str) -> None:
    if size > LARGEST_PICTURE:
        raise TooLargeError(f"{name} is larger than the limit of {LARGEST_PICTURE >> 20} MB for a picture. Shrink it.")


def decode_picture(data: bytes, name: str) -> Picture:
    """Of an animation, the first frame. What this gives is read back as itself, so a digest survives an export."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of damaged metadata, and of sizes that are refused here
        image = _opened(data, name)
        image.load()
        turn, strip = _turn_of(image), STRIPPERS.get(image.format or "")
        if (flat := _in_opaque_srgb(image)) is image and turn is None and strip:
            image.close()
            (picture := Picture(strip(data))).image().load()
            return picture
    if flat is not image:
        image.close()
    picture = encoded(flat if turn is None else flat.transpose(turn))
    require_small(len(picture.data), f"{name}, once converted,")
    return picture


def encoded(image: Image.Image, is_lossy: bool = False) -> Picture:
    """`image` is in RGB."""
    image.info, saved = {}, io.BytesIO()
    if is_lossy or image.width * image.height > MOST_LOSSLESS_PIXELS:
        image.save(saved, "JPEG", quality=JPEG_QUALITY)
        return Picture(bare_jpeg(saved.getvalue()))
    image.save(saved, "PNG", compress_level=3)
    return Picture(bare_png(saved.getvalue()))


def _opened(data: bytes, name: str) -> Image.Image:
    """Only its header is read."""
    from pi_heif import register_heif_opener

    register_heif_opener()
    too_large = TooLargeError(
        f"{name} is larger than the limit of {MOST_PIXELS // 10**6} megapixels, or {LONGEST_SIDE:,} pixels a side. "
        "Shrink it."
    )
    try:
        image = Image.open(io.BytesIO(data), formats=FORMATS)
    except Image.DecompressionBombError:
        raise too_large from None
    except UnidentifiedImageError:
        raise InputError(f"{name} is damaged, or is not a {NAMED} picture. Save it as PNG or JPEG.") from None
    if image.width * image.height > MOST_PIXELS or max(image.size) > LONGEST_SIDE:
        raise too_large
    return image


def _turn_of(image: Image.Image) -> Image.Transpose | None:
    with suppress(SyntaxError, ValueError, TypeError, OSError):  # viewers show a picture whose EXIF is damaged
        return TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return None


def _in_opaque_srgb(image: Image.Image) -> Image.Image:
    """The image itself, if it is so already."""
    profile, alpha = image.info.get("icc_profile"), None
    if image.mode.startswith("I"):  # 16 bits of grey, which `convert` would clip rather than scale
        return image.point(lambda value: value / 257 + 0.5).convert("L").convert("RGB")
    if image.has_transparency_data:
        image = image if image.mode == "RGBA" else image.convert("RGBA")
        alpha = image.getchannel("A")
    if image.mode not in ("RGB", "CMYK"):
        image = image.convert("RGB")
    image = _without_profile(image, profile) if profile else image
    image = image if image.mode == "RGB" else image.convert("RGB")
    if alpha is None:
        return image
    flat = Image.new("RGB", image.size, "white")
    flat.paste(image, mask=alpha)
    if not flat.convert("L").point(lambda value: value < NEARLY_WHITE).getbbox() and alpha.getbbox():
        flat.paste("black", (0, 0, *flat.size))  # a white logo would vanish
        flat.paste(image, mask=alpha)
    return flat


def _without_profile(image: Image.Image, profile: bytes) -> Image.Image:
    """A profile that is sRGB changes no pixel. Nor does one that is damaged, or is for other channels."""
    from PIL import ImageCms

    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), image.mode, "RGB")
    except ImageCms.PyCMSError:
        return image
    if image.mode == "RGB":
        colours = bytes(level for colour in product(range(0, 256, 51), repeat=3) for level in colour)
        probe = Image.frombytes("RGB", (len(colours) // 3, 1), colours)
        if max(ImageChops.difference(probe, transform.apply(probe)).tobytes()) <= SRGB_TOLERANCE:
            return image
    return transform.apply(image)
