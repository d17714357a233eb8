import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

from advfast.data.pairs import load_pairs
from advfast.errors import InputError

CLEAN = """image,text,labels,split
images/0.png,"A dog, a café",dog,train
images/1.png,Dog and cat,cat;dog,train
images/2.png,The cat,cat,train
images/3.png,A zebra and a cat,cat,query
"""
SAVED = {
    "clean": CLEAN,
    "excel": "\ufeff" + CLEAN.replace("\n", "\r\n").replace("/", "\\") + ",,,\r\n",
    "title": "My pairs\n\n" + CLEAN,
    "bare names": CLEAN.replace("images/", ""),
    "decomposed": CLEAN.replace("é", "e\u0301"),
    "python list": CLEAN.replace("cat;dog", "\"['cat', 'Dog']\""),
    "semicolons": """Set; File name; Category; Caption
Training; images/0.png; dog; A dog, a café
TRAIN; images/1.png; cat, dog; Dog and cat
train; images/2.png; cat; The cat
Test; images/3.png; Cat; A zebra and a cat
""",
}


@pytest.fixture
def load(tmp_path):
    (tmp_path / "images").mkdir()
    for n in range(4):
        Image.new("RGB", (12, 9), (n, 0, 0)).save(tmp_path / "images" / f"{n}.png")

    def load(text, **options):
        (tmp_path / "data.csv").write_bytes(text.encode())
        return load_pairs(tmp_path, **options)

    return load


def table(labels="abab", parts=("",) * 4):
    rows = enumerate(zip(labels, parts, strict=True))
    return "image,text,labels,split\n" + "".join(f'{n}.png,x,"{a}",{b}\n' for n, (a, b) in rows)


@pytest.mark.parametrize("text", SAVED.values(), ids=SAVED)
def test_every_way_to_save_gives_the_same_pairs(load, text):
    pairs = load(text)
    assert pairs.vocabulary == ["cat", "dog", "café"]
    assert pairs.texts.tolist() == [[0, 1, 1], [1, 1, 0], [1, 0, 0], [1, 0, 0]]
    assert pairs.classes == ["cat", "dog"]
    assert pairs.labels.tolist() == [[0, 1], [1, 1], [1, 0], [1, 0]]
    assert pairs.train.tolist() == pairs.database.tolist() == [0, 1, 2]
    assert pairs.query.tolist() == [3]
    assert pairs.captions[1] == "Dog and cat"
    assert [pairs.read_image(n, 4)[0, 0, 0] for n in range(4)] == [0, 1, 2, 3]


@pytest.mark.parametrize(
    "labels",
    [
        ["2", "10", "2 10", "2"],
        ["2.0", "1.0E+01", "[2, 10]", "02"],
        ["1 0", "0 1", "1 1", "[1. 0.]"],
        ["big cat", "dog", "big  cat|dog", "Big Cat"],
    ],
)
def test_forms_of_labels(load, labels):
    assert load(table(labels)).labels.tolist() == [[1, 0], [0, 1], [1, 1], [1, 0]]


def test_splits(load):
    pairs = load(table(parts=["train", "train+db", "gallery", "query"]))
    assert (pairs.train.tolist(), pairs.database.tolist()) == ([0, 1], [1, 2])
    pairs = load(table(parts=["db", "val", "db", "test"]))
    assert pairs.train.tolist() == pairs.database.tolist() == [0, 2]
    assert len(load(table()).query) == 1
    assert len(load(table(parts="wxyz"), split="2,2").query) == 2


def test_an_image_on_both_sides_of_the_split_is_reported(load):
    with pytest.warns(UserWarning, match=r"1 queries .* 0\.png"):
        load(CLEAN.replace("3.png", "0.png"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("2.png", "9.png"), "row 4, column 'image': there is no file"),
        (CLEAN.replace("images/2.png", "x" * 999), "row 4, column 'image': there is no file"),
        ("Title\n" + CLEAN.replace("The cat", ""), "row 5, column 'text': the text is missing"),
        (CLEAN.replace("query", "qeury"), "row 5, column 'split': 'qeury'"),
        (CLEAN.replace("query", "train+query"), "row 5, column 'split'"),
        (CLEAN.replace("query", ""), "row 5, column 'split'"),
        (CLEAN.replace("cat;dog", "cat dog"), "row 3, column 'labels': .* one class or several"),
        (table(["a", "b", "#N/A", "a"]), "row 4, column 'labels': the label is missing"),
        (table(["1", "2", "2.5", "1"]), "row 4, column 'labels': .* not a class id"),
        (table(["0 1", "1 0", "0 1 1", "0 1"]), "row 4, column 'labels': 3 labels"),
        ("image,text,labels\n", "no rows"),
        ("image,labels\n0.png,a\n", "text or texts"),
    ],
)
def test_mistakes_are_located(load, text, message):
    with pytest.raises(InputError, match=message):
        load(text)


def test_paths_that_hold_no_pairs(tmp_path):
    with pytest.raises(InputError, match="no file or folder"):
        load_pairs(tmp_path / "none")
    with pytest.raises(InputError, match=r"holds no \.csv"):
        load_pairs(tmp_path)
    for name in ("a.csv", "b.csv", "c.pkl"):
        (tmp_path / name).touch()
    with pytest.raises(InputError, match="2 CSV files"):
        load_pairs(tmp_path)
    with pytest.raises(InputError, match="pickle"):
        load_pairs(tmp_path / "c.pkl")


def test_pascal_sentences(real_data):
    pairs = load_pairs(real_data / "pascal-sentences")
    assert (pairs.labels.shape, len(pairs.train), len(pairs.query)) == ((999, 20), 799, 200)
    assert_array_equal(pairs.train, pairs.database)
    centres = pairs.labels[pairs.train].T @ pairs.texts[pairs.train].astype(float)
    guesses = (pairs.texts[pairs.query] @ (centres / centres.sum(0)).T).argmax(1)
    assert np.mean(pairs.labels[pairs.query, guesses]) > 0.65
