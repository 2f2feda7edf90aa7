"""Sizes past which input is refused. docs/data.md lists them for users."""

MAX_FILE_BYTES = 2**30
MAX_ROW_CHARS = 1_000_000
MAX_LABEL_CHARS = 1_000
MAX_IMAGE_PIXELS = 400_000_000
MAX_REPLY_CHARS = 8_000_000
