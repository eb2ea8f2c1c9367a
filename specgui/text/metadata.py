"""Takes all but the pixels out of a PNG or a JPEG. Saving it anew would change a JPEG's pixels, and may grow a PNG."""

import re

PNG_CHUNKS = (b"IHDR", b"IDAT")
PNG_END = b"\0\0\0\0IEND\xaeB`\x82"
JPEG_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd9-\xfe]")  # not a restart or an escaped 0xff, which belong to a scan
JFIF, ADOBE, COMMENT, SCAN, END = 0xE0, 0xEE, 0xFE, 0xDA, 0xD9
PLAIN_JFIF = b"\xff\xe0\0\x10JFIF\0\x01\x01\0\0\x01\0\x01\0\0"  # with no thumbnail


def bare_png(data: bytes) -> bytes:
    kept, at = [data[:8]], 8
    while at < len(data) and (kind := data[at + 4 : at + 8]) != b"IEND":
        end = at + 12 + int.from_bytes(data[at : at + 4], "big")
        if kind in PNG_CHUNKS and end <= len(data):
            kept.append(data[at:end])
        at = end
    return b"".join([*kept, PNG_END])


def bare_jpeg(data: bytes) -> bytes:
    """What follows its end goes too: phones put more pictures there, or a film."""
    kept, at, is_in_scan = [data[:2]], 2, False
    while found := JPEG_MARKER.search(data, at):
        start, marker = found.start(), found[0][1]
        if is_in_scan:
            kept.append(data[at:start])
        if marker == END:
            return b"".join([*kept, found[0]])
        at, is_in_scan = start + 2 + int.from_bytes(data[start + 2 : start + 4], "big"), marker == SCAN
        # JFIF's and Adobe's segments tell a decoder whether the channels are YCbCr or RGB.
        if marker == JFIF and data.startswith(b"JFIF", start + 4):
            kept.append(PLAIN_JFIF)
        elif marker == ADOBE and data.startswith(b"Adobe", start + 4):
            kept.append(b"\xff\xee\0\x0e" + data[start + 4 : start + 16])
        elif not JFIF <= marker <= COMMENT:
            kept.append(data[start:at])
    return b"".join([*kept, data[at:] * is_in_scan])
