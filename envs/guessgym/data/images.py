"""Opening photos as people have them, and passing them around as data URLs."""

import base64
import io
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps
from pillow_heif import register_heif_opener

from guessgym.errors import InputError
from guessgym.limits import MAX_IMAGE_PIXELS

# Pillow's decoders raise all of these on damaged files.
IMAGE_ERRORS = (OSError, ValueError, SyntaxError, EOFError, RuntimeError)
SIDE = 512  # in pixels, of the square that a policy is shown
_THUMBNAIL_SIDE = 96
_JPEG_QUALITY = 88
_PILLOW_LIMIT_LOCK = threading.Lock()


class ImageTooLarge(InputError):
    """An image has more pixels than the limit allows."""


@contextmanager
def open_image(path: Path) -> Iterator[Image.Image]:
    """Open an image under our limit on pixels, read from its header, in place of Pillow's.

    Pillow's lower limit is global and is checked again while decoding, so images are opened one at
    a time.
    """
    with _PILLOW_LIMIT_LOCK:
        pillow_limit = Image.MAX_IMAGE_PIXELS
        Image.MAX_IMAGE_PIXELS = None
        try:
            with Image.open(path) as image:
                if image.width * image.height > MAX_IMAGE_PIXELS:
                    raise ImageTooLarge(
                        f"{path}: {image.width}×{image.height} is over the limit of "
                        f"{MAX_IMAGE_PIXELS // 10**6} megapixels."
                    )
                yield image
        finally:
            Image.MAX_IMAGE_PIXELS = pillow_limit


def read_photo(path: Path, longest_side: int) -> Image.Image:
    """Read a photo upright, in RGB on white, and no larger than `longest_side`."""
    register_heif_opener()
    try:
        with open_image(path) as original:
            small = _shrunk(original, longest_side)
            upright = ImageOps.exif_transpose(small).convert("RGBA")
    except InputError:
        raise
    except IMAGE_ERRORS as error:
        raise InputError(f"{path}: not a readable image ({error}).") from None
    on_white = Image.new("RGB", upright.size, "white")
    on_white.paste(upright, mask=upright)
    return on_white


def _shrunk(image: Image.Image, longest_side: int) -> Image.Image:
    """Return the image in RGB or RGBA, and no larger than `longest_side`."""
    bounds = (longest_side, longest_side)
    image.draft("RGB", bounds)  # lets a JPEG be decoded at a fraction of its size
    if image.mode.startswith("I"):  # 16 bits, which converting would clip
        image = image.convert("I").point(lambda value: value / 256)
    if image.mode != "RGB" or image.has_transparency_data:
        image = image.convert("RGBA")
    image.thumbnail(bounds)
    return image


def read_square(path: Path) -> Image.Image:
    """Read a photo as a policy is shown it: fitted into a white square."""
    return ImageOps.pad(read_photo(path, SIDE), (SIDE, SIDE), color="white")


def data_url(image: Image.Image) -> str:
    """Return the image as the data URL of a JPEG, without its metadata."""
    encoded = io.BytesIO()
    image.save(encoded, "JPEG", quality=_JPEG_QUALITY)
    return f"data:image/jpeg;base64,{base64.b64encode(encoded.getvalue()).decode()}"


@lru_cache(maxsize=32)
def image_of(url: str) -> Image.Image:
    """Return the image that a data URL holds."""
    _, _, encoded = url.partition(",")
    return Image.open(io.BytesIO(base64.b64decode(encoded))).convert("RGB")


@lru_cache(maxsize=256)
def thumbnail(url: str) -> str:
    """Return the data URL of a small copy of an image, for reports."""
    return data_url(ImageOps.contain(image_of(url), (_THUMBNAIL_SIDE, _THUMBNAIL_SIDE)))


def image_part(url: str) -> dict[str, object]:
    """Return the part of a chat message that shows an image, in OpenAI's form."""
    return {"type": "image_url", "image_url": {"url": url}}


def image_urls(messages: Iterable[Mapping[str, Any]]) -> list[str]:
    """Return the URLs of all the images in a chat, in order."""
    urls = []
    for message in messages:
        if isinstance(message["content"], list):
            for part in message["content"]:
                if part["type"] == "image_url":
                    urls.append(part["image_url"]["url"])
    return urls
