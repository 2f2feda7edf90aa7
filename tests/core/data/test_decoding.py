"""A text file is read in the encoding that it or the user names, and never in a guessed one."""

import pytest

from guessgym import InputError, read_table
from guessgym.data.decoding import EncodingError, read_text

LEGACY = {
    "Windows-1250": "hořké třešně",
    "iso8859-2": "ležák",
    "cp852": "Plzeň",
    "cp1252": "crème “brûlée”",
    "Latin-1": "win £100",
    "cp850": "größer",
    "mac-roman": "mañana",
    "cp1254": "sipariş",
    "cp1251": "привет",
    "koi8-r": "пиво",
    "shift_jis": "注文",
    "gbk": "订单",
    "utf-16-le": "plain",
    "utf-16-be": "ležák",
    "UTF-32": "ležák",
}


@pytest.fixture
def save(tmp_path):
    def write(text, encoding):
        (tmp_path / "a.csv").write_bytes(f"n,text\n1,{text}\n".encode(encoding))
        return tmp_path / "a.csv"

    return write


@pytest.mark.parametrize(("encoding", "text"), LEGACY.items())
def test_another_encoding_is_refused_until_it_is_named(save, encoding, text):
    file = save(text, encoding)
    with pytest.raises(EncodingError, match=r"as UTF-8.*--encoding or the task's `encoding`"):
        read_table(file, ["text"])
    [row] = read_table(file, ["text"], encoding=encoding)
    assert row.text("text") == text


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("named", [None, "cp1250"])
def test_a_byte_order_mark_decides(save, encoding, named):
    assert read_text(save("ležák", encoding), named) == "n,text\n1,ležák\n"


@pytest.mark.parametrize("name", ["latin-22", "base64", "rot13", "undefined", "a\0"])
def test_a_name_that_is_no_encoding_of_text_is_refused(save, name):
    with pytest.raises(InputError, match="Unknown encoding"):
        read_text(save("a", "utf-8"), name)
