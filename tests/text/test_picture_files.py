"""Reading pictures. Pillow's own reading of each file is the oracle."""

import base64
import io
import random
import struct
import zlib

import numpy as np
import pytest
from picture_files import COLOURS, KINDS, SECRET, corners, exif, flag, saved, srgb
from PIL import Image, ImageOps

from specgui.errors import InputError
from specgui.text import picture_files, picture_parts
from specgui.text.picture_files import decode_picture
from specgui.text.picture_parts import bytes_in, picture_part, with_pictures_read
from specgui.text.picture_reader import PictureReader


def noisy(chance):
    size = chance.randint(1, 70), chance.randint(1, 70)
    return Image.frombytes("RGB", size, chance.randbytes(3 * size[0] * size[1]))


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_looks_the_same_and_keeps_no_metadata(kind):
    picture = decode_picture(data := KINDS[kind](), kind)
    assert picture_files.SIGNATURE.match(data)
    assert (picture.image().mode, picture.size) == ("RGB", (96, 64))
    assert np.abs(corners(picture.image()) - COLOURS).max() <= 6
    assert SECRET not in picture.data and not picture.image().getexif()
    assert decode_picture(data, kind) == picture == decode_picture(picture.data, kind)


def test_a_plain_file_keeps_exactly_its_pixels(monkeypatch):
    monkeypatch.setattr(picture_files, "MOST_LOSSLESS_PIXELS", 0)  # so that saving it anew would show
    for seed in range(60):
        chance = random.Random(seed)
        options = {"exif": exif(), "icc_profile": srgb(), "comment": SECRET + b"\xff\xd9", "xmp": SECRET}
        options |= {"progressive": True, "restart_marker_blocks": 2, "keep_rgb": True, "optimize": True}
        chosen = {name: value for name, value in options.items() if chance.random() < 0.5}
        data = saved(noisy(chance), chance.choice(["PNG", "JPEG"]), **chosen)
        picture = decode_picture(data + SECRET, "a")
        assert picture.image().tobytes() == Image.open(io.BytesIO(data)).tobytes()
        assert SECRET not in picture.data and len(picture.data) <= len(data)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_each_orientation(kind):
    for orientation in range(10):
        data = saved(noisy(random.Random(orientation)), kind, exif=exif(orientation))
        upright, image = ImageOps.exif_transpose(Image.open(io.BytesIO(data))), decode_picture(data, "a").image()
        assert (image.size, image.tobytes()) == (upright.size, upright.tobytes())


def test_damaged_metadata_is_passed_over():
    data = saved(flag(), "PNG", exif=b"Exif\0\0not a TIFF", icc_profile=b"not a profile")
    assert decode_picture(data, "a").image().tobytes() == flag().tobytes()


def test_sixteen_bits_are_scaled_and_a_white_logo_stays_visible():
    grey = Image.fromarray(np.array([[0, 257 * 100, 65535]], np.uint16))
    assert decode_picture(saved(grey, "PNG"), "a").image().getchannel(0).tobytes() == bytes([0, 100, 255])
    logo = Image.frombytes("LA", (2, 1), bytes([255, 255, 255, 0]))
    assert decode_picture(saved(logo, "PNG"), "a").image().getchannel(0).tobytes() == bytes([255, 0])


@pytest.mark.parametrize("size", [(8001, 8000), (32_001, 1), (100_000, 100_000)])
def test_too_many_pixels_are_refused_from_the_header(size):
    data = saved(flag(), "PNG")  # its pixels are too few to decode as this size
    header = b"IHDR" + struct.pack(">II", *size) + data[24:29]
    with pytest.raises(InputError, match="a.png is larger than the limit of 64 megapixels"):
        decode_picture(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:], "a.png")


def test_base64_as_tools_write_it():
    data = bytes(range(256))
    plain = base64.b64encode(data).decode()
    for text in (plain.rstrip("="), base64.encodebytes(data).decode(), base64.urlsafe_b64encode(data).decode()):
        assert bytes_in(f"data:image/jpg;name=a;base64,{text}", "It") == data
    assert bytes_in("DATA:;BASE64," + plain.replace("+", "%2B").replace("=", "%3D"), "It") == data
    for text in ("é", "b'AAAA'", "A"):
        with pytest.raises(InputError, match="not valid base64"):
            bytes_in(f"data:image/png;base64,{text}", "It")


def test_a_request_has_limits_on_its_pictures(monkeypatch):
    def request(count):
        return [{"content": [picture_part("data:;base64," + base64.b64encode(saved(flag(), "PNG")).decode())] * count}]

    with pytest.raises(InputError, match="101 pictures, and the limit is 100"):
        with_pictures_read(request(101), pytest.fail)
    monkeypatch.setattr(picture_parts, "MOST_PIXELS_IN_ALL", 2 * 96 * 64)
    assert len(with_pictures_read(request(2), decode_picture)[0]["content"]) == 2
    with pytest.raises(InputError, match="megapixels in all"):
        with_pictures_read(request(3), decode_picture)


@pytest.mark.slow
def test_a_picture_is_decoded_once_for_each_caller_and_a_bad_one_is_named():
    reader, data = PictureReader(), KINDS["HEIC"]()
    first = reader.read(data, "a", "me")
    assert reader.read(data, "b", "me") is first
    assert (theirs := reader.read(data, "a", "you")) == first and theirs is not first
    for bad, cause in [
        (KINDS["JPEG"]()[:-200], "cannot be read as a picture .*truncated"),
        (saved(flag(), "TIFF"), "is damaged, or is not a PNG"),
        (bytes(33 << 20), "is larger than the limit of 32 MB"),
    ]:
        with pytest.raises(InputError, match=f"^It {cause}"):
            reader.read(bad, "It")
