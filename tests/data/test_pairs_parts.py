"""Files with a variable for each part of the split."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from advfast.data.pairs import load_pairs
from advfast.errors import InputError
from tests.data.mat_files import save_v5, save_v73

DRAW = np.random.default_rng(0)
FEATURES, TEXTS = DRAW.random((20, 11), np.float32), DRAW.integers(0, 2, (20, 13))
IDS = np.array([1, 2, 3] * 5 + [3] * 5)[:, None]  # the queries lack two classes
ROWS = slice(0, 15), slice(15, 20)


def variables(names, rows=ROWS, images=FEATURES):
    arrays = (array[part] for part in rows for array in (images, TEXTS, IDS))
    return dict(zip(names.split(), arrays, strict=True))


@pytest.mark.parametrize("save", [save_v5, save_v73])
@pytest.mark.parametrize("turn", [np.asarray, np.transpose])
@pytest.mark.parametrize(
    "names",
    [
        "I_tr T_tr L_tr I_te T_te L_te",
        "XDatabase YDatabase databaseL XTest YTest testL",
        "train_img train_txt train_lab query_img query_txt query_lab",
    ],
)
def test_separate_training_and_test_variables(tmp_path, names, turn, save):
    save(tmp_path / "d.mat", {name: turn(x) for name, x in variables(names).items()})
    pairs = load_pairs(tmp_path / "d.mat")
    assert_array_equal(pairs.image_features, FEATURES)
    assert_array_equal(pairs.texts, TEXTS)
    assert_array_equal(pairs.labels, np.equal(IDS, [1, 2, 3]))
    assert pairs.train.tolist() == pairs.database.tolist() == list(range(15))
    assert pairs.query.tolist() == list(range(15, 20))


def test_three_parts_of_pixels_keep_their_split(tmp_path):
    pixels = DRAW.integers(0, 256, (20, 8, 8, 3), np.uint8)
    names = "I_tr T_tr L_tr I_db T_db L_db I_te T_te L_te"
    np.savez(tmp_path / "d.npz", **variables(names, (slice(0, 6), *ROWS), pixels))
    pairs = load_pairs(tmp_path)
    assert (len(pairs.train), len(pairs.database), len(pairs.query)) == (6, 15, 5)
    assert_array_equal(pairs.read_image(pairs.query[1], 8), pixels[16])
    with pytest.raises(InputError, match="would leak"):
        load_pairs(tmp_path, split="5,10")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"L_te": None}, "no query labels"),
        ({"T_te": TEXTS[15:, :12]}, "parts differ"),
        ({"X_te": FEATURES[15:]}, "both I_te and X_te"),
    ],
)
def test_mistakes_are_named(tmp_path, change, message):
    stored = variables("I_tr T_tr L_tr I_te T_te L_te") | change
    save_v5(tmp_path / "d.mat", {name: x for name, x in stored.items() if x is not None})
    with pytest.raises(InputError, match=message):
        load_pairs(tmp_path)
