import pytest

from mapsim.errors import MapsimError
from mapsim.files.text import read_text


def test_read_text_strips_bom_and_normalizes_line_endings(tmp_path):
    (tmp_path / "a.txt").write_bytes("\ufeffcafé\r\n※\r".encode())
    assert read_text(tmp_path / "a.txt") == "café\n※\n"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "a.txt: no such file"),
        (b"x" * 101, "a.txt is too large"),
        ("one\ntwo\ncafé".encode("cp1252"), "a.txt, line 3: not UTF-8"),
        ("one".encode("utf-16"), "a.txt, line 1: not UTF-8"),
    ],
)
def test_read_text_error_names_cause(tmp_path, content, message):
    if content:
        (tmp_path / "a.txt").write_bytes(content)
    with pytest.raises(MapsimError, match=message):
        read_text(tmp_path / "a.txt", max_bytes=100)


def test_read_text_rejects_directory(tmp_path):
    with pytest.raises(MapsimError, match="directory"):
        read_text(tmp_path)
