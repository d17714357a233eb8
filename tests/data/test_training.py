import errno
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections import Counter
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from advfast.data import cache, images
from advfast.data.folder import ImageFolder
from advfast.data.loader import shuffled
from advfast.data.pairs import Pairs
from advfast.data.training import TrainingImages, pick_decoder
from advfast.errors import InputError
from tests.toys import write_images

COUNT, SIZE = 12, 9
NAMES = [f"{n:02}.png" for n in range(COUNT)]
GPU = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(autouse=True)
def _roomy_disk(monkeypatch):
    monkeypatch.setattr(cache, "_DISK_RESERVE", 0)


@pytest.fixture
def folder(tmp_path):
    return ImageFolder(write_images(tmp_path / "photos", NAMES, (SIZE, SIZE)))


@pytest.fixture
def decodes(folder, monkeypatch):
    """How often each file was decoded."""
    counts, read = Counter(), images.read_image

    def counted(path, *rest):
        if os.path.dirname(path) == str(folder.root):  # not an earlier test's reading ahead
            counts.update([os.path.basename(path)])
        return read(path, *rest)

    monkeypatch.setattr(images, "read_image", counted)
    return counts


@pytest.fixture(params=["file", "device"])
def loader(request, folder, monkeypatch):
    monkeypatch.setattr(cache, "_room_on", lambda _: 1e9 * (request.param == "device"))
    return TrainingImages(folder.read, COUNT, SIZE, GPU)


def run(loader, folder, epochs=3, seed=0):
    """The indices used, with each batch's pixels checked against its files."""
    used = []
    for indices, pixels in loader.batches(islice(shuffled(COUNT, 4, seed), epochs * COUNT // 4)):
        assert pixels.dtype == torch.uint8
        assert pixels.is_contiguous(memory_format=torch.channels_last)
        expected = [Image.open(folder.root / NAMES[index]) for index in indices]
        assert np.array_equal(pixels.cpu().permute(0, 2, 3, 1), expected)
        pixels.zero_()  # which must not reach the cache
        used += indices
    return used


def test_each_image_is_decoded_once(loader, folder, decodes):
    asked = [index for batch in islice(shuffled(COUNT, 4, 0), 9) for index in batch]
    assert run(loader, folder) == asked
    assert decodes == Counter(NAMES)


def test_the_first_batch_does_not_wait_for_the_rest(loader, decodes):
    next(loader.batches(shuffled(COUNT, 2, 0)))
    assert len(decodes) <= 6


def test_changed_files_are_noticed(loader, folder, decodes):
    run(loader, folder)
    first, second, third = (folder.root / name for name in NAMES[:3])
    before = first.stat()
    first.write_bytes(second.read_bytes())
    os.utime(first, ns=(before.st_atime_ns, before.st_mtime_ns))  # as `cp -p` may
    content = third.read_bytes()
    third.unlink()
    with pytest.warns(UserWarning, match=r"02\.png"):
        assert 2 not in run(loader, folder)
    third.write_bytes(content)
    assert 2 in run(loader, folder)
    assert decodes == Counter([*NAMES, "00.png", "02.png", "02.png"])


def test_an_unreadable_image_is_named_once_and_replaced(loader, folder, decodes):
    for name in ("03.png", "07.png"):
        (folder.root / name).write_bytes(b"")
    with pytest.warns(UserWarning, match=r"0[37]\.png") as named:
        assert set(run(loader, folder)) == set(range(COUNT)) - {3, 7}
    assert (len(named), sorted(loader.skipped)) == (2, [3, 7])
    assert decodes == Counter(NAMES)


@pytest.mark.filterwarnings("ignore:cannot read")
def test_a_stand_in_depends_only_on_its_index(folder):
    for name in NAMES[:6]:
        (folder.root / name).write_bytes(b"")
    pairs = set()
    for seed in range(8):
        order = list(islice(shuffled(COUNT, 1 + seed, seed), 12))
        loader = TrainingImages(folder.read, COUNT, SIZE, cache=seed % 2 == 0)
        for asked, (used, _) in zip(order, loader.batches(order), strict=True):
            pairs |= set(zip(asked, used, strict=True))
    assert len(pairs) == COUNT
    assert all(used == asked if asked >= 6 else used >= 6 for asked, used in pairs)
    assert len({used for asked, used in pairs if asked < 6}) > 1


def test_a_mostly_unreadable_folder_is_an_error(loader, folder):
    for name in NAMES[:7]:
        (folder.root / name).write_bytes(b"")
    with pytest.raises(InputError, match="most images are unreadable, 7 of the 12"):
        run(loader, folder)


@pytest.mark.filterwarnings("ignore:cannot read")
def test_a_folder_that_vanishes_is_an_error(loader, folder):
    (folder.root / NAMES[0]).unlink()
    run(loader, folder)
    folder.root.rename(folder.root.with_name("gone"))
    with pytest.raises(InputError, match="no longer be read"):
        run(loader, folder)


def test_rows_of_an_array_stand_in_only_for_each_other():
    pixels = np.random.default_rng(0).integers(0, 256, (40, 8, 8, 3)).astype(float)
    pixels[1, 0, 0, 0] = np.nan
    pairs, rows = Pairs.from_arrays(pixels, np.eye(40), np.arange(40) % 2), np.array([9, 1, 30])
    loader = TrainingImages(pairs.read_image, rows, 8)
    with pytest.warns(UserWarning, match="image 1 "):
        ((used, batch),) = loader.batches([np.arange(3)])
    assert used in ([0, 0, 2], [0, 2, 2])
    assert np.array_equal(batch.permute(0, 2, 3, 1), pixels[rows[used]])


@pytest.mark.parametrize("kept", [0, 5])
def test_the_cache_keeps_to_its_limit(folder, decodes, monkeypatch, kept):
    monkeypatch.setenv("ADVFAST_CACHE_GB", str((kept + 0.5) * 3 * SIZE**2 / 1e9))
    run(TrainingImages(folder.read, COUNT, SIZE), folder)
    assert [decodes[name] for name in NAMES] == [1] * kept + [3] * (COUNT - kept)


def test_the_cache_leaves_as_much_of_the_disk_as_it_takes(folder, decodes, monkeypatch):
    free = SimpleNamespace(free=3.5 * 3 * SIZE**2)
    monkeypatch.setattr("shutil.disk_usage", lambda _: free)
    run(TrainingImages(folder.read, COUNT, SIZE), folder)
    assert list(decodes.values()).count(1) == 4


@pytest.mark.parametrize("fault", ["refused", "short", "lost"])
def test_a_full_disk_costs_only_speed(folder, monkeypatch, fault):
    calls, write = iter(range(1000)), os.pwrite

    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    def failing(file, content, offset):
        if next(calls) < 5:
            return write(file, content, offset)
        if fault == "refused":
            refuse()
        return write(file, content[:50], offset) if fault == "short" else len(content)

    monkeypatch.setattr(os, "pwrite", failing)
    monkeypatch.setattr(os, "fsync", refuse)
    with pytest.warns(UserWarning, match="cannot cache") as told:
        assert len(run(TrainingImages(folder.read, COUNT, SIZE), folder)) == 3 * COUNT
    assert len(told) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_cache_is_private_and_gone_after_a_kill(folder, tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    code = f"""
from advfast.data.folder import ImageFolder
from advfast.data.training import TrainingImages
loader = TrainingImages(ImageFolder({str(folder.root)!r}).read, {COUNT}, {SIZE})
print(len(list(loader.batches([[0, 1], [1, 2]]))), flush=True)
input()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    monkeypatch.setenv("TMPDIR", str(scratch))
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as job:
        assert job.stdout.readline() == b"2\n"
        held = [f for f in os.scandir(f"/proc/{job.pid}/fd") if str(scratch) in os.readlink(f)]
        assert {(f.stat().st_nlink, f.stat().st_mode & 0o777) for f in held} == {(0, 0o600)}
        run(TrainingImages(folder.read, COUNT, SIZE), folder)  # a second job on the same folder
        job.send_signal(signal.SIGKILL)
    assert not list(scratch.iterdir())
    assert sorted(os.listdir(folder.root)) == NAMES


def test_bad_settings(folder, monkeypatch):
    with pytest.raises(InputError, match="one of auto, pillow, dali"):
        TrainingImages(folder.read, COUNT, SIZE, decoder="opencv")
    monkeypatch.setenv("ADVFAST_CACHE_GB", "lots")
    with pytest.raises(InputError, match="ADVFAST_CACHE_GB"):
        TrainingImages(folder.read, COUNT, SIZE)


def test_without_dali(monkeypatch):
    monkeypatch.setattr("advfast.data.training.find_spec", lambda _: None)
    assert pick_decoder(torch.device("cuda")) == "pillow"
    with pytest.raises(InputError, match=r"advfast\[dali\]"):
        pick_decoder(torch.device("cuda"), "dali")


def test_an_abandoned_loader_ends_its_threads(folder):
    before = set(threading.enumerate())
    batches = TrainingImages(folder.read, COUNT, SIZE).batches(shuffled(COUNT, 4, 0))
    next(batches)
    started = set(threading.enumerate()) - before
    del batches
    for thread in started:
        thread.join(30)
    assert {thread.is_alive() for thread in started} == {False}
