import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

from advfast.data.loader import load_batches
from advfast.data.pairs import Pairs
from advfast.data.pairs.split import seeded_split
from advfast.errors import InputError

PIXELS = np.random.default_rng(0).integers(0, 256, (10, 8, 8, 3), np.uint8)
BAGS = np.eye(10, 6)
IDS = np.arange(10) % 3


def make(images=PIXELS, texts=BAGS, labels=IDS, **options):
    return Pairs.from_arrays(images, texts, labels, **options)


def with_cell(array, index, value):
    array = np.array(array, float)
    array[index] = value
    return array


@pytest.mark.parametrize(
    ("count", "split", "sizes", "overlap"),
    [
        (20_015, None, (5_000, 14_015, 1_000), 0),
        (190_421, None, (5_000, 183_321, 2_100), 0),
        (195_834, None, (5_000, 183_321, 2_100), 0),
        (25_000, "FLICKR-25K", (5_000, 14_015, 1_000), 0),
        (20_015, "2000,10000,18015", (10_000, 18_015, 2_000), 10_000),
        (100, "10, 30", (30, 90, 10), 30),
        (100, "10,30,70", (30, 70, 10), 10),
        (100, None, (80, 80, 20), 80),
        (50_000, None, (10_000, 48_000, 2_000), 10_000),
    ],
)
def test_split_sizes(count, split, sizes, overlap):
    train, database, query = parts = seeded_split(count, split, 0)
    assert tuple(len(np.unique(part)) for part in parts) == sizes
    assert len(np.intersect1d(train, database)) == overlap
    assert not np.isin(query, np.union1d(train, database)).any()


def test_a_seed_means_the_same_rows_for_ever():
    assert seeded_split(20, "4,8", 0).query.tolist() == [0, 9, 11, 12]
    assert seeded_split(20, "4,8", 1).query.tolist() == [3, 5, 6, 19]


@pytest.mark.parametrize(
    "images",
    [
        PIXELS,
        PIXELS.astype(np.int64),
        PIXELS.astype(np.float32),
        PIXELS / 255,
        list(PIXELS),
        torch.from_numpy(PIXELS).permute(0, 3, 1, 2) / 255,
    ],
)
def test_forms_of_pixels(images):
    pairs = make(images)
    (batch,) = load_batches(pairs.read_image, [[9, 0, 4]], 8)
    assert_array_equal(batch.permute(0, 2, 3, 1), PIXELS[[9, 0, 4]], strict=True)
    assert pairs.image_features is None
    assert pairs.read_image(0, 5).shape == (5, 5, 3)


def test_grey_pixels_become_rgb():
    assert_array_equal(make(PIXELS[..., :1]).read_image(2, 8), PIXELS[2][..., [0, 0, 0]])


def test_features(monkeypatch):
    monkeypatch.setattr("advfast.data.pairs.arrays._BLOCK", 12)
    counts = with_cell(BAGS, (9, 5), 300.5)  # only the last block is not binary
    pairs = make(BAGS, counts)
    assert pairs.read_image is None
    assert_array_equal(pairs.image_features, BAGS.astype(np.float32), strict=True)
    assert_array_equal(pairs.texts, counts.astype(np.float32), strict=True)
    assert not pairs.bag_of_words
    assert_array_equal(make().texts, BAGS.astype(np.uint8), strict=True)
    assert make().bag_of_words


@pytest.mark.parametrize(
    "labels",
    [IDS, IDS + 1.0, IDS[:, None], np.eye(3)[IDS], 2 * np.eye(3)[IDS] - 1, list("abcabcabca")],
)
def test_forms_of_labels(labels):
    assert_array_equal(make(labels=labels).labels, np.eye(3, dtype=bool)[IDS], strict=True)


def test_class_names():
    assert make(labels=IDS * 2).classes == ["class 0", "class 2", "class 4"]
    pairs = make(labels=IDS + 1, classes=list("wxyz"))
    assert pairs.classes == list("wxyz")
    assert_array_equal(pairs.labels.argmax(1), IDS + 1)


def test_the_vocabulary_is_the_common_words_of_the_training_rows(monkeypatch):
    texts = [f"The dog, {'a Cat' if n % 2 else 'ant'} once{n}" for n in range(120)] + ["zebra"] * 5
    arrays = np.ones((125, 2)), texts, np.arange(125) % 2
    split = ["train"] * 120 + ["query"] * 5
    assert make(*arrays, split=split).vocabulary == ["dog", "ant", "cat"]
    monkeypatch.setattr("advfast.data.pairs.words.MAX_WORDS", 2)
    assert make(*arrays, split=split).texts[[0, 1, 124]].tolist() == [[1, 1], [1, 0], [0, 0]]
    imposed = make(*arrays, split=split, vocabulary=["zebra", "cat"])
    assert imposed.texts[[0, 1, 124]].tolist() == [[0, 0], [0, 1], [1, 0]]


def test_the_fingerprint_follows_labels_texts_and_split():
    others = [
        make(seed=1),
        make(split="2,5"),
        make(labels=IDS[::-1]),
        make(texts=BAGS[::-1]),
        make(texts=BAGS * 2),
        make(texts=BAGS * 3),
    ]
    assert len({pairs.fingerprint() for pairs in [make(), *others]}) == 7
    assert make(BAGS, np.asfortranarray(BAGS > 0)).fingerprint() == make().fingerprint()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"images": PIXELS[:9]}, "9 images, 10 texts and 10 labels"),
        ({"images": PIXELS - 120.0}, "no mean subtracted"),
        ({"images": with_cell(PIXELS, (3, 0, 0, 0), np.nan)}, "0 to 255"),
        ({"images": PIXELS[:, :3]}, "exactly one axis"),
        ({"images": PIXELS[..., 0]}, r"pixels are \(N, H, W, 3\)"),
        ({"images": [PIXELS[0], PIXELS[1, :4]]}, "cannot be made one array"),
        ({"images": ["none.png"] * 10}, "images, row 0 .*no file none.png"),
        ({"texts": with_cell(BAGS, (4, 2), np.nan)}, "texts, row 4, column 2 .*nan"),
        ({"texts": with_cell(BAGS, (4, 2), 1e300)}, "row 4, column 2 .*finite"),
        ({"texts": np.broadcast_to(0, (10, 10**9))}, "over the limit"),
        ({"texts": IDS}, "must be a matrix"),
        ({"texts": ["the"] * 10}, "no word occurs"),
        ({"texts": ["dog"] * 10, "vocabulary": ["cat"]}, "no word of the vocabulary"),
        ({"texts": ["dog"] * 10, "vocabulary": ["dog", "dog"]}, "repeats 'dog'"),
        ({"vocabulary": ["dog"]}, "6 columns"),
        ({"labels": with_cell(IDS, 7, 0.5)}, "row 7.*0.5 is not a class id"),
        ({"labels": with_cell(BAGS, (1, 3), 2)}, "row 1, column 3 .*0 or 1"),
        ({"labels": IDS * 0}, "same labels"),
        ({"labels": 3}, "an entry per pair"),
        ({"classes": ["a", "b"]}, "row 2.*from 0 to 1"),
        ({"split": "5,6"}, "cannot split 10 pairs"),
        ({"split": "0,6"}, "cannot split 10 pairs"),
        ({"split": "nuswide"}, "2,100 queries"),
        ({"split": "1,000,5"}, "QUERY,TRAIN"),
        ({"split": ["train"] * 10}, "no query"),
        ({"split": ["train", "query"]}, "2 rows of 10"),
    ],
)
def test_mistakes_are_named(change, message):
    with pytest.raises(InputError, match=message):
        make(**change)
