"""A picture as an attachment, with its thumbnail."""

from specgui.store.records import Attachment, StoredPicture
from specgui.text.picture_files import decode_picture, encoded
from specgui.text.pictures import Picture

# Those that cannot be read are here too, so that they are refused as pictures.
SUFFIXES = ".png .jpg .jpeg .jfif .webp .gif .heic .heif .avif .bmp .tif .tiff".split()
THUMBNAIL = 480, 480  # twice the size at which it is drawn, for dense screens


def read(data: bytes, name: str, most_characters: int = 0) -> Attachment:
    return Attachment(name=name, text="", pictures=[stored(decode_picture(data, name))])


def stored(picture: Picture, page: int = 0) -> StoredPicture:
    (small := picture.image()).thumbnail(THUMBNAIL)
    (width, height), thumbnail = picture.size, encoded(small, is_lossy=True).data
    return StoredPicture(
        digest=picture.digest, width=width, height=height, page=page, data=picture.data, thumbnail=thumbnail
    )
