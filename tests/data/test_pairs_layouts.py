import shutil

import h5py
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal
from PIL import Image

from advfast.data.images import resize_and_crop
from advfast.data.loader import load_batches
from advfast.data.pairs import load_pairs
from advfast.errors import InputError
from tests.data.mat_files import save_v5, save_v73

_random = np.random.default_rng(0)
# Noise that is wider than high: no swap of width and height, or of colours, goes unseen.
PIXELS = _random.integers(0, 256, (7, 10, 14, 3), np.uint8)
TAGS = _random.integers(0, 2, (7, 5), np.uint8)
LABELS = _random.integers(0, 2, (7, 4), np.uint8)
FEATURES = _random.random((7, 6), np.float32)
CAPTIONS = ["red", "blue sky", "red sky", "café", "red sea", "sky", "blue"]
both_versions = pytest.mark.parametrize("save", [save_v5, save_v73])


def assert_pictures(pairs, rows=range(7)):
    (batch,) = load_batches(pairs.read_image, [range(len(pairs))], 8)
    expected = [resize_and_crop(Image.fromarray(PIXELS[row]), 8) for row in rows]
    assert_array_equal(batch.permute(0, 2, 3, 1), expected)


def assert_content(pairs):
    assert_array_equal(pairs.texts, TAGS, strict=True)
    assert_array_equal(pairs.labels, LABELS > 0, strict=True)
    assert_pictures(pairs)


def save_text_v73(path, variables):
    def write(name, value):
        if value.dtype == object:
            links = [write(f"#refs#/{n}", np.array([text])).ref for n, text in enumerate(value)]
            kind, stored = "cell", np.array([links], h5py.ref_dtype)
        else:
            codes = value.ravel().view(np.uint32).reshape(len(value), -1)
            kind, stored = "char", np.where(codes, codes, ord(" ")).astype(np.uint16).T
        file[name] = stored
        file[name].attrs["MATLAB_class"] = np.bytes_(kind)
        return file[name]

    with h5py.File(path, "w") as file:
        for name, value in variables.items():
            write(name, np.asarray(value))


def write_pictures(folder):
    folder.mkdir(parents=True)
    for n, pixels in enumerate(PIXELS):
        Image.fromarray(pixels).save(folder / f"im{n}.jpg", "PNG")  # lossless


@both_versions
@pytest.mark.parametrize("dtype", [np.uint8, np.float64])
@pytest.mark.parametrize(
    ("names", "axes", "turn"),
    [
        ("images YAll LAll", (1, 2, 3, 0), np.transpose),
        ("IAll YAll LAll", (1, 2, 3, 0), np.asarray),
        ("IAll TAll LAll", (0, 3, 1, 2), np.asarray),
        ("IAll TAll LAll", (0, 1, 2, 3), np.transpose),
    ],
)
def test_one_mat_file(tmp_path, monkeypatch, save, dtype, names, axes, turn):
    monkeypatch.setattr("advfast.data.pairs.arrays._BLOCK", 20)
    arrays = (array.astype(dtype) for array in (PIXELS.transpose(axes), turn(TAGS), turn(LABELS)))
    save(tmp_path / "FLICKR-25K.mat", dict(zip(names.split(), arrays, strict=True)))
    assert_content(load_pairs(tmp_path / "FLICKR-25K.mat"))


@pytest.mark.parametrize("nested", [False, True])
def test_a_file_per_variable(tmp_path, nested):
    for save, name, array in [
        (save_v73, "IAll", PIXELS.transpose(1, 2, 3, 0)),
        (save_v5, "YAll", scipy.sparse.csc_array(TAGS.astype(float))),
        (save_v5, "LAll", LABELS),
        (save_v5, "XAll", FEATURES),
    ]:
        folder = tmp_path / name if nested else tmp_path
        folder.mkdir(exist_ok=True)
        save(folder / f"nus-wide-tc21-{name.lower()}.mat", {name: array})
    save_v5(folder / "vgg.mat", {"classes": np.eye(2)})
    assert_content(load_pairs(tmp_path))


def test_one_file_of_a_set_stands_for_the_set(tmp_path):
    for name, array in {"IAll": PIXELS, "YAll": TAGS, "LAll": LABELS}.items():
        save_v5(tmp_path / f"a-{name.lower()}.mat", {name: array})
        save_v5(tmp_path / f"b-{name.lower()}.mat", {name: array[::-1]})
    assert_content(load_pairs(tmp_path / "a-yall.mat"))
    with pytest.raises(InputError, match=r"both IAll in .*a-iall.mat and IAll in .*b-iall"):
        load_pairs(tmp_path)


@pytest.mark.parametrize("form", ["matrix", "column", "cells", "text file"])
@pytest.mark.parametrize("prefix", ["/home/someone/flickr/photos/", "D:\\photos\\", ""])
@pytest.mark.parametrize("save", [save_v5, save_text_v73])
def test_index_caption_and_label(tmp_path, save, form, prefix):
    write_pictures(tmp_path / "photos")
    save(tmp_path / "index.mat", {"index": [f"{prefix}im{n}.jpg" for n in range(7)]})
    save_v5(tmp_path / "label.mat", {"category": LABELS})
    if form == "text file":
        (tmp_path / "caption.txt").write_text("\n".join(CAPTIONS) + "\n", "utf-8")
    else:
        captions = np.array(CAPTIONS, object if form == "cells" else str)
        shape = (7, 1) if form == "column" else 7
        save(tmp_path / "caption.mat", {"caption": captions.reshape(shape)})
    pairs = load_pairs(tmp_path)
    assert pairs.captions == CAPTIONS
    assert_array_equal(pairs.labels, LABELS)
    assert_pictures(pairs)
    shutil.rmtree(tmp_path / "photos")
    with pytest.raises(InputError, match="put or link the folder of the images"):
        load_pairs(tmp_path / "index.mat")


@pytest.mark.parametrize("suffix", ["npz", "mat"])
def test_features_with_names_and_a_split(tmp_path, suffix):
    path = tmp_path / f"pairs.{suffix}"
    arrays = {"image_features": FEATURES, "texts": -FEATURES, "labels": np.arange(7) % 2}
    arrays |= {"classes": ["cat", "horse"], "split": ["query"] * 2 + ["train"] * 5}
    np.savez(path, **arrays) if suffix == "npz" else save_v5(path, arrays)
    pairs = load_pairs(path)
    assert_array_equal(pairs.image_features, FEATURES, strict=True)
    assert_array_equal(pairs.texts, -FEATURES, strict=True)
    assert (pairs.classes, pairs.query.tolist()) == (["cat", "horse"], [0, 1])
    assert_array_equal(pairs.labels[:, 1], np.arange(7) % 2)


def test_npy_files(tmp_path):
    arrays = {"images": PIXELS, "texts": TAGS, "labels": LABELS, "vocabulary": list("abcde")}
    for name, array in arrays.items():
        np.save(tmp_path / name, array)
    assert_content(load_pairs(tmp_path, vocabulary=list("abcde")))
    with pytest.raises(InputError, match="other words"):
        load_pairs(tmp_path, vocabulary=list("edcba"))


@both_versions
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"YAll": np.eye(7)}, "either the first or the last axis"),
        ({"LAll": LABELS[:6]}, r"same number of pairs: .*LAll in .* is \(6, 4\)"),
        ({"LAll": LABELS * 2}, r"LAll in .*, row \d, column \d"),
        ({"IAll": PIXELS - 120.0}, "no mean subtracted"),
        ({"IAll": None}, "has no images .*only: .*YAll"),
    ],
)
def test_bad_mat_files(tmp_path, save, change, message):
    arrays = {"IAll": PIXELS, "YAll": TAGS, "LAll": LABELS} | change
    save(tmp_path / "a.mat", {name: array for name, array in arrays.items() if array is not None})
    with pytest.raises(InputError, match=message):
        load_pairs(tmp_path)


@pytest.mark.parametrize("items_first", [False, True])
def test_pixels_stay_on_disk(tmp_path, items_first):
    count = 1_000_000
    save_v73(
        tmp_path / "a.mat", {"YAll": np.ones((count, 2), np.uint8), "LAll": np.arange(count) % 2}
    )
    shape = (3_000, 3_000, 3, count) if items_first else (count, 3, 3_000, 3_000)
    with h5py.File(tmp_path / "a.mat", "r+") as file:  # 27 TB, were it ever written
        file.create_dataset("IAll", shape, "u1", chunks=(1, 3, 3, 3_000), fillvalue=9)
    pairs = load_pairs(tmp_path)
    if items_first:
        with pytest.raises(InputError, match="set TMPDIR"):
            pairs.read_image(0, 4)
    else:
        assert_array_equal(pairs.read_image(count - 1, 4), np.full((4, 4, 3), 9))


def test_bad_npz_files(tmp_path):
    path = tmp_path / "a.npz"
    np.savez(path, images=FEATURES, texts=np.array(CAPTIONS, object), labels=LABELS)
    with pytest.raises(InputError, match=r"texts in .* not plain numbers or strings"):
        load_pairs(path)
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(InputError, match=r"a\.npz is damaged"):
        load_pairs(path)


@pytest.mark.parametrize("lists", ["mirflickr25k_annotations_v080", "mirflickr/annotations", ""])
def test_raw_mirflickr(tmp_path, lists):
    root = tmp_path / "mirflickr"
    write_pictures(root)
    files = {f"mirflickr/meta/tags/tags{n}.txt": "sky\r\nb&w\r\nrare\r\n" for n in range(7)}
    files |= {
        "mirflickr/meta/tags/tags2.txt": "rare\n",
        "mirflickr/meta/tags/tags5.txt": "b&w\n",
        "mirflickr/doc/common_tags.txt": "sky 40\r\nb&w 30\r\nsea 20\r\n",
        f"./{lists}/dog.txt": "5\r\n1\r\n2\r\n",
        f"./{lists}/bird.txt": "4\n5\n\n",
        f"./{lists}/bird_r1.txt": "3\n",
        f"./{lists}/README.txt": "About the annotations",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(text.encode())
    for path in (tmp_path, root):
        pairs = load_pairs(path)
        assert (pairs.classes, pairs.vocabulary) == (["bird", "dog"], ["sky", "b&w", "sea"])
        assert pairs.labels.tolist() == [[0, 1], [1, 0], [1, 1]]
        assert pairs.texts.tolist() == [[1, 1, 0], [1, 1, 0], [0, 1, 0]]
        assert_pictures(pairs, [1, 4, 5])
    (root / "doc" / "common_tags.txt").unlink()
    assert_pictures(load_pairs(root), [1, 2, 4, 5])
    (tmp_path / lists / "dog.txt").write_text("1\nim2\n")
    with pytest.raises(InputError, match=r"dog\.txt, line 2: 'im2'"):
        load_pairs(root)


def test_the_real_mirflickr_files_get_the_papers_split(tmp_path, real_data):
    for path in (real_data / "mirflickr25k").glob("*.mat"):
        (tmp_path / path.name).symlink_to(path)
    save_v73(tmp_path / "mirflickr25k-iall.mat", {"IAll": np.zeros((2, 2, 3, 20_015), np.uint8)})
    pairs = load_pairs(tmp_path)
    assert (pairs.texts.shape, pairs.labels.shape) == ((20_015, 1_386), (20_015, 24))
    assert pairs.bag_of_words
    assert (len(pairs.query), len(pairs.train), len(pairs.database)) == (1_000, 5_000, 14_015)
