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


def read(tmp_path, text, **options):
    (tmp_path / "m.txt").write_bytes(text.encode() if isinstance(text, str) else text)
    return read_text_matrix(tmp_path / "m.txt", **options).tolist()


@pytest.mark.parametrize("text", SPELLINGS.values(), ids=SPELLINGS)
def test_every_spelling_gives_one_matrix(tmp_path, text):
    assert read(tmp_path, text) == MATRIX


def test_bit_strings_are_codes_but_not_class_ids(tmp_path):
    assert read(tmp_path, "10\n11\n", content="codes") == [[1, 0], [1, 1]]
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
        ("#DIV/0!,1,0\n1,1,0\n", "line 1: .*#div"),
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


@pytest.mark.parametrize(
    ("text", "labels"),
    [
        ("data/my cat.jpg 0 1 1\ndata/b.jpg 1 0 0\n", [[0, 1, 1], [1, 0, 0]]),
        ("a.jpg,0\nb.jpg,1\nc.jpg,2\n", [[0], [1], [2]]),
        ("a.jpg\t7\t640\t480\nb.jpg\t3\t64\t48\n", [[7], [3]]),
        ("a.JPEG n01443537 3 8\nb.JPEG n01629819 0 0\n", [[1443537], [1629819]]),
        ("image;width;label\na.jpg;640;7\nb.jpg;64;3\n", [[7], [3]]),
    ],
)
def test_labels_after_file_names(tmp_path, text, labels):
    assert read(tmp_path, text) == labels


def test_a_header_must_say_which_column_is_the_label(tmp_path):
    with pytest.raises(InputError, match="head the right one"):
        read(tmp_path, "image,width,height\na.jpg,640,480\n")


def test_hashes_keep_all_their_bits(tmp_path):
    text = f"hash\n{2**64 - 3}\n-3\n101\n"
    assert read(tmp_path, text, content="packed") == [[2**64 - 3], [2**64 - 3], [101]]
    with pytest.raises(InputError, match=r"line 2: .* all its digits"):
        read(tmp_path, "5\n1.84467E+19\n", content="packed")
