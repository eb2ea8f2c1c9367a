"""A picture in a message."""

import base64
import hashlib
import io
from dataclasses import dataclass, field
from functools import cached_property

from PIL import Image


@dataclass(frozen=True)
class Picture:
    """A PNG or a JPEG that has been checked: upright, opaque and in RGB."""

    data: bytes = field(repr=False)

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.data).hexdigest()

    @cached_property
    def size(self) -> tuple[int, int]:
        """Its width and height."""
        return self.image().size

    @property
    def media_type(self) -> str:
        return "image/png" if self.data.startswith(b"\x89PNG") else "image/jpeg"

    @property
    def data_url(self) -> str:
        return f"data:{self.media_type};base64,{base64.b64encode(self.data).decode()}"

    def image(self) -> Image.Image:
        return Image.open(io.BytesIO(self.data), formats=("PNG", "JPEG"))
