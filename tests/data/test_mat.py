import h5py
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal

from advfast.data.mat import LazyArray, MatFile
from advfast.errors import InputError
from tests.data.mat_files import save_v5, save_v73

IMAGES = np.arange(5 * 3 * 4 * 2, dtype=np.uint8).reshape(5, 3, 4, 2)
both_versions = pytest.mark.parametrize("save", [save_v5, save_v73])


@both_versions
def test_both_versions_read_alike(tmp_path, save):
    sparse = {"tags": np.eye(3, 5), "none": np.zeros((2, 3))}
    variables = {name: scipy.sparse.csc_array(value) for name, value in sparse.items()}
    save(tmp_path / "a.mat", {"images": IMAGES, **variables})
    with MatFile(tmp_path / "a.mat") as file:
        assert sorted(file.names) == ["images", "none", "tags"]
        images = file["images"]
        assert isinstance(images, LazyArray) == (save is save_v73)
        assert (images.shape, images.dtype, len(images)) == (IMAGES.shape, np.uint8, 5)
        for index in [(), 2, slice(1, 4), [0, 3], (slice(None), 1), (4, 2, slice(1, 3), 0)]:
            assert_array_equal(images[index], IMAGES[index], strict=True)
        assert_array_equal(np.asarray(images), IMAGES)
        for name, value in sparse.items():
            assert_array_equal(file[name], value, strict=True)
        with pytest.raises(InputError, match=r"has no LAll, only: .*images"):
            file["LAll"]


@both_versions
@pytest.mark.parametrize("kept", [0, 60, 200, -20])
def test_a_cut_file_is_named(tmp_path, save, kept):
    path = tmp_path / "cut.mat"
    save(path, {"x": np.random.default_rng(0).random((40, 40))})
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(InputError, match=r"cut\.mat is damaged"), MatFile(path) as file:
        np.asarray(file["x"])


def test_a_missing_file_is_not_called_damaged(tmp_path):
    with pytest.raises(FileNotFoundError):
        MatFile(tmp_path / "none.mat")


def test_a_huge_array_can_be_sliced_but_not_read_whole(tmp_path):
    with h5py.File(tmp_path / "a.mat", "w") as file:
        file.create_dataset("huge", (10**5, 10**6), "u1", chunks=(10**5, 1))
        file.create_group("settings")
    with MatFile(tmp_path / "a.mat") as file:
        assert file["huge"][7].shape == (10**5,)
        with pytest.raises(InputError, match="over the limit"):
            np.asarray(file["huge"])
        with pytest.raises(InputError, match="settings is not an array of numbers"):
            file["settings"]


def test_the_mirflickr_labels(real_data):
    with MatFile(real_data / "mirflickr25k" / "mirflickr25k-lall.mat") as file:
        assert file["LAll"].shape == (20_015, 24)
