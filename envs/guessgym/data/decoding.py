"""Reading a text file. It is UTF-8, unless a byte order mark or the user says otherwise."""

import codecs
from pathlib import Path
from typing import NamedTuple

import webencodings

from guessgym.errors import InputError
from guessgym.limits import checked_file

BYTE_ORDER_MARK = "\ufeff"
_BYTES_SEARCHED_FOR_NUL = 1000


class EncodingError(InputError):
    """A file's bytes are not text in the encoding that it was read with."""


class TextEncoding(NamedTuple):
    """How a file stores text: the name of a Python codec, and the byte order mark, if any."""

    name: str
    mark: bytes = b""

    def encode(self, text: str) -> bytes:
        """Return the bytes of a file that holds `text` in this encoding."""
        try:
            return self.mark + text.encode(self.name)
        except UnicodeEncodeError as error:
            raise InputError(
                f"the encoding, {self.name}, has no {error.object[error.start]!r}. "
                "Save the input as UTF-8, or write another format."
            ) from None


class Decoded(NamedTuple):
    """A file's text, and the encoding in which it can be written back."""

    text: str
    encoding: TextEncoding


def read_text(path: str | Path, encoding: str | None = None) -> str:
    """Return the text of a file."""
    return read_decoded(checked_file(path), encoding, "text file").text


def read_decoded(file: Path, encoding: str | None, expected: str) -> Decoded:
    """Decode a file. `expected` says what it should be, such as "table", for the error."""
    data = file.read_bytes()
    codec = codec_named(encoding or "utf-8")
    try:
        text, codec_name = _decode(data, codec)
    except UnicodeDecodeError as error:
        if b"\0" in data[:_BYTES_SEARCHED_FOR_NUL]:
            raise _binary_file(file, expected) from None
        raise _wrong_encoding(file, error, encoding) from None
    first_line = text[:_BYTES_SEARCHED_FOR_NUL].lstrip().partition("\n")[0]
    if "\0" in first_line:  # one further down may be padding, which some exports leave in a cell
        raise _binary_file(file, expected)

    mark = BYTE_ORDER_MARK.encode(codec_name, errors="ignore")
    own_encoding = TextEncoding(codec_name, mark if data.startswith(mark) else b"")
    return Decoded(text.lstrip(BYTE_ORDER_MARK), own_encoding)


def codec_named(encoding: str) -> codecs.CodecInfo:
    """Return Python's codec of that name. Python knows more names than the web's standard does."""
    try:
        name = codecs.lookup(encoding).name
        "a".encode(name)  # refuses a codec that is not for text, such as base64
    except (LookupError, ValueError):
        raise InputError(f"Unknown encoding {encoding!r}. Try one such as 'cp1250'.") from None
    return codecs.lookup(name.removesuffix("-sig"))  # the mark is kept apart from the codec


def _decode(data: bytes, codec: codecs.CodecInfo) -> tuple[str, str]:
    """Return the text and the name of the codec that read it. A byte order mark beats `codec`."""
    if codec.name.startswith("utf-32"):  # its mark would be taken for that of UTF-16
        return data.decode(codec.name), codec.name
    text, used = webencodings.decode(data, webencodings.Encoding(codec.name, codec), "strict")
    return text, used.codec_info.name


def _wrong_encoding(file: Path, error: UnicodeDecodeError, encoding: str | None) -> EncodingError:
    line = error.object.count(b"\n", 0, error.start) + 1
    return EncodingError(
        f"{file}, line {line}: not valid {encoding or 'UTF-8'}. Save the file as UTF-8 (in Excel, "
        '"CSV UTF-8"), or name its encoding, such as cp1252 or cp1250, with --encoding or the '
        "task's `encoding` argument."
    )


def _binary_file(file: Path, expected: str) -> EncodingError:
    return EncodingError(
        f"{file}: not a {expected}, as it holds binary data. If it is text in UTF-16 or UTF-32, "
        "save it as UTF-8, or name its encoding, such as utf-16-le, with --encoding or the "
        "task's `encoding` argument."
    )
