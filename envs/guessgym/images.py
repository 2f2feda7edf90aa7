"""Opening images of any size that we allow."""

import threading
from pathlib import Path

from PIL import Image

from guessgym.errors import InputError
from guessgym.limits import MAX_IMAGE_PIXELS

# Pillow's decoders raise all of these on damaged files.
IMAGE_ERRORS = (OSError, ValueError, SyntaxError, EOFError, RuntimeError)
_PILLOW_LIMIT = threading.Lock()


def open_image(path: Path) -> Image.Image:
    """Read the header only, applying our pixel limit in place of Pillow's lower one."""
    with _PILLOW_LIMIT:
        pillow_limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            image = Image.open(path)
        finally:
            Image.MAX_IMAGE_PIXELS = pillow_limit
    if image.width * image.height > MAX_IMAGE_PIXELS:
        image.close()
        raise InputError(
            f"{path}: {image.width}×{image.height} is over the limit of "
            f"{MAX_IMAGE_PIXELS // 10**6} megapixels."
        )
    return image
