import pytest

from advfast.data.text_matrix import read_text_matrix
from advfast.errors import InputError

MATRIX = [[1, -0.5, 0], [-1, 2, 1], [0.25, 1, -1]]
SPELLINGS = {
    "spaces": "1 -0.5 0\n-1 2 1\n0.25 1 -1\n",
    "matlab": "   1.0e+00  -5.0E-01   0\n  -1   2   1\n   .25   +1  -1",
    "windows": "\ufeff1,-0.5,0\r\n-1,2,1\r\n0.25,1,-1\r\n",
    "decimal commas": "1;-0,5;0;\n;;;\n−1;2;1;\n0,25;1;-1;\n",
    "tabs": "1\t-0,5\tFALSE\n-1\t2\tTrue\n\n0,25\t1\t-1\t\n",
    "title": '2024 codes\n\nb0,b1,b2\n"1", "-0.5", 0\n-1, 2, 1 # second\n0.25, 1, -1\n',
    "pandas": ",0,1,2\n0,1,-0.5,0\n1,-1,2,1\n2,0.25,1,-1\n",
    "pandas without an index": "0,1,2\n1,-0.5,0\n-1,2,1\n0.25,1,-1\n",
}


def read(tmp_path, content, **options):
    (tmp_path / "m.txt").write_bytes(content.encode() if isinstance(content, str) else content)
    return read_text_matrix(tmp_path / "m.txt", **options).tolist()


@pytest.mark.parametrize("text", SPELLINGS.values(), ids=SPELLINGS)
def test_every_spelling_gives_one_matrix(tmp_path, text):
    assert read(tmp_path, text) == MATRIX


def test_bit_strings_are_codes_but_not_class_ids(tmp_path):
    assert read(tmp_path, "10\n11\n", bit_strings=True) == [[1, 0], [1, 1]]
    assert read(tmp_path, "10\n11\n") == [[10], [11]]


def test_class_ids_that_count_up_are_kept(tmp_path):
    assert read(tmp_path, "0\n1\n2\n3\n") == [[0], [1], [2], [3]]
    assert read(tmp_path, "0 1 2 3\n") == [[0, 1, 2, 3]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no row of numbers"),
        ("title\n\n1,0\n1,x\n1,1\n", "line 4: .*'x'"),
        ("1,0\n\n1,0,1\n1,1\n", "line 3: .* from 2 to 3"),
        ("1,,0\n", "line 1: "),
        ("a,b,c\nNA,1,0\n1,1,0\n", "line 2: .*'na'"),
        ("1\t\t0\n1\t\t1\n", "line 1: "),
        ("1 0\n".encode("utf-16"), "not UTF-8"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, content)


def test_the_size_limit(tmp_path, monkeypatch):
    monkeypatch.setattr("advfast.data.limits.MAX_TEXT_BYTES", 3)
    with pytest.raises(InputError, match=r"save it as \.npy"):
        read(tmp_path, "1 0 1\n")
