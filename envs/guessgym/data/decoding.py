"""Turning a text file's bytes into text."""

import codecs
import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from guessgym.errors import InputError, warn
from guessgym.limits import MAX_FILE_BYTES

_REMEDY = 'Save it as UTF-8, or give the task its encoding, such as encoding="iso8859-2".'
_BOMS = [
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
]
# Any bytes are valid in both code pages, and general detectors confuse them on mostly English
# text with a few Czech names. What tells them apart is whether the letters fit one language.
_ALPHABETS = {
    "cp1250": ["áčďéěíňóřšťúůýžäôĺľŕöü", "ąćęłńóśźż", "áéíóöőúüű", "čćđšž", "ăâîşţ"],
    "cp1252": ["àâçéèêëîïôœùûäöüß", "áéíñóúüç", "áâãàçéêíóôõú", "àèéìòù", "åæøäöé"],
}
_NON_ASCII_LETTER = re.compile(r"[^\W\d_a-zA-Z]")
_MISPLACED = re.compile(
    r"(?<![^\W\d_])[^\W\d_a-zA-ZàáéèåíóúÀÉÈ](?![^\W\d_])"  # a letter alone, as £ read as Ł
    r"|(?<=[^\W\d_])[\ufffd¹³¼¾¿¥£±](?=[^\W\d_])|\ufffd"  # a symbol inside a word
)


class Decoded(NamedTuple):
    text: str
    encoding: str  # one that adds no byte order mark of its own
    mark: str

    @classmethod
    def of(cls, data: bytes, encoding: str) -> "Decoded":
        name = codecs.lookup(encoding).name.removesuffix("-sig")
        if name in ("utf-16", "utf-32"):
            name += "-be" if data.startswith("\ufeff".encode(f"{name}-be")) else "-le"
        marked = data.decode(name)
        text = marked.lstrip("\ufeff")
        return cls(text, name, marked[: len(marked) - len(text)])

    def encode_alike(self, text: str) -> bytes:
        try:
            return (self.mark + text).encode(self.encoding)
        except UnicodeEncodeError as error:
            raise InputError(
                f"the input's encoding, {self.encoding}, has no {error.object[error.start]!r}. "
                "Save the input as UTF-8, or write another format."
            ) from None


def checked_file(path: str | Path) -> Path:
    file = Path(path).expanduser()
    if not file.is_file():
        raise InputError(f"{file}: {'a folder, not a file' if file.is_dir() else 'no such file'}.")
    if file.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{file}: larger than the limit of {MAX_FILE_BYTES // 2**20:,} MiB.")
    return file


def check_unpacked_size(file: Path, size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise InputError(f"{file}: unpacks to over the limit of {MAX_FILE_BYTES // 2**20:,} MiB.")


def read_text(path: str | Path, encoding: str | None = None) -> str:
    return read_decoded(path, encoding).text


def read_decoded(path: str | Path, encoding: str | None = None) -> Decoded:
    """Read `encoding`, or else UTF-8, UTF-16, UTF-32, Windows-1250 or Latin-1 (as Windows-1252)."""
    file = checked_file(path)
    data = file.read_bytes()
    if not encoding:
        return _decode_undeclared(data, file)
    try:
        return Decoded.of(data, encoding)
    except LookupError:
        raise InputError(f"Unknown encoding {encoding!r}. Try one such as 'iso8859-2'.") from None
    except ValueError as error:
        raise InputError(f"{file}: not valid {encoding} ({error}).") from None


def _decode_undeclared(data: bytes, file: Path) -> Decoded:
    encoding = next((name for bom, name in _BOMS if data.startswith(bom)), "utf-8")
    head = data[:200]
    if encoding == "utf-8" and head.count(0) > len(head) // 4:
        encoding = "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
    try:
        return Decoded.of(data, encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        lenient = data.decode("utf-8", "replace")
        invalid = lenient.count("\ufffd")
        valid = len(lenient) - len(lenient.encode("ascii", "ignore")) - invalid
        # Legacy text hardly ever forms valid UTF-8 by accident.
        if encoding != "utf-8" or valid * 10 > invalid or 0 in head:
            raise InputError(
                f"{file}, line {line}: not valid {encoding.upper()}; the file is damaged, mixes "
                f"encodings or is not text. {_REMEDY}"
            ) from None
    return Decoded.of(data, _legacy_encoding(data, file))


def _legacy_encoding(data: bytes, file: Path) -> str:
    central, western = (data.decode(name, "replace") for name in _ALPHABETS)
    if central == western and "\ufffd" not in central:
        return "cp1252"
    at = next(
        i for i, (a, b) in enumerate(zip(central, western, strict=True)) if a != b or a == "\ufffd"
    )
    around = slice(max(at - 10, 0), at + 10)
    lead = _misfits(western, "cp1252") - _misfits(central, "cp1250")
    text, name = (central, "Windows-1250") if lead > 0 else (western, "Latin-1")
    # Loan words bring è and ñ together as readily as Czech does č and ň, which share their bytes.
    differing = {b for a, b in zip(central, western, strict=True) if a != b}
    if lead == 0 or (lead > 0 and differing <= set("èñ")) or "\ufffd" in text:
        line = central.count("\n", 0, at) + 1
        raise InputError(
            f"{file}, line {line}: the encoding is ambiguous: {central[around]!r} in Windows-1250, "
            f"{western[around]!r} in Latin-1. {_REMEDY}"
        )
    warn(f"{file} is not UTF-8 and was read as {name}, as in {text[around]!r}. Wrong? {_REMEDY}")
    return "cp1250" if lead > 0 else "cp1252"


def _misfits(text: str, encoding: str) -> int:
    letters = Counter(_NON_ASCII_LETTER.findall(text.lower()))
    foreign = min(
        sum(count for letter, count in letters.items() if letter not in alphabet)
        for alphabet in _ALPHABETS[encoding]
    )
    return foreign + len(_MISPLACED.findall(text))
