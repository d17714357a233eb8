import errno
import os
import shutil
from pathlib import Path

import pytest
import torch

from advfast.errors import InputError
from advfast.storage import SCRATCH
from advfast.transfer import Classifier, export, generate
from tests.toys import SIZE, colour_classifier, read_pixels, write_images


def small_net():
    return colour_classifier().module


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


@pytest.fixture
def disk(monkeypatch):
    """Set `disk.room` to the number of files that still fit. The next one is cut short."""

    def write(path, content):
        write.room -= 1
        if write.room < 0:
            real(path, content[:20])
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(path, content)

    real, write.room = Path.write_bytes, float("inf")
    monkeypatch.setattr(Path, "write_bytes", write)
    return write


@pytest.fixture
def options(tmp_path):
    data = write_images(tmp_path / "data", [f"{n % 2}/{n}.png" for n in range(5)])
    model = Classifier(small_net(), size=SIZE)
    return {"data": data, "surrogate": model, "target": 1, "batch_size": 2, "progress": False}


@pytest.mark.parametrize("room", [0, 1, 3, 6, 9])
def test_an_interrupted_call_is_finished_by_the_same_one(options, tmp_path, disk, room):
    def run(root):
        paths = generate("noise", out=root, clean_out=root / "clean", **options)
        return [path.relative_to(root) for path in paths]

    names, out = run(tmp_path / "whole"), tmp_path / "out"
    disk.room = room
    with pytest.raises(OSError, match=r"cannot write .*\d\.png: No space"):
        run(out)
    assert contents(out).items() < contents(tmp_path / "whole").items()
    kept = {path: path.stat().st_ino for path in out.rglob("*.png")}
    (out / SCRATCH.format("killed")).touch()
    disk.room = 10 - len(kept)
    assert run(out) == run(out) == names
    assert contents(out) == contents(tmp_path / "whole")
    assert kept == {path: path.stat().st_ino for path in kept}


def test_a_folder_never_mixes_origins(options, tmp_path):
    options |= {"run": "mim", "iterations": 2, "out": tmp_path / "out"}
    first, *rest = generate(**options)
    for path in rest:
        path.unlink()
    edited = shutil.copytree(options["data"], tmp_path / "edited")
    shutil.copy(edited / "1/1.png", edited / "0/0.png")
    other = small_net()
    next(other.parameters()).data += 0.1
    for change in (
        {"eps": 8 / 255},
        {"target": 2},
        {"iterations": 3},
        {"run": "dim"},
        {"surrogate": Classifier(other, size=SIZE)},
        {"surrogate": Classifier(options["surrogate"].module, size=SIZE, mean=(0.1, 0.1, 0.1))},
        {"data": edited},
        {"data": write_images(tmp_path / "more", ["7/x.png"])},
    ):
        with pytest.raises(InputError, match="choose another folder"):
            generate(**options | change)
    assert list(options["out"].rglob("*.png")) == [first]
    assert generate(**options | {"batch_size": 3}) == [first, *rest]


def test_a_run_is_resumed_wherever_it_has_moved(attack, photos, tmp_path):
    paths = generate(attack, data=photos, out=tmp_path / "out")
    before = contents(tmp_path / "out")
    paths[-1].unlink()
    generate(shutil.copytree(attack.folder, tmp_path / "moved"), data=photos, out=tmp_path / "out")
    assert contents(tmp_path / "out").keys() == before.keys()
    os.truncate(paths[0], paths[0].stat().st_size - 30)
    with pytest.raises(InputError, match=f"{paths[0].name} exists already"):
        generate(attack, data=photos, out=tmp_path / "out")


def test_labels_from_a_file(options, tmp_path):
    options |= {"run": "mim", "target": "none", "iterations": 2}
    flat = tmp_path / "flat"
    flat.mkdir()
    for path in options["data"].glob("*/*"):
        shutil.copy(path, flat)
    (tmp_path / "val.txt").write_text("".join(f"{n}.png {n % 2}\n" for n in range(5)))
    listed = generate(**options | {"data": flat}, labels=tmp_path / "val.txt", out=tmp_path / "a")
    by_folder = sorted(generate(**options, out=tmp_path / "b"), key=lambda path: path.name)
    assert torch.equal(*(torch.stack(list(map(read_pixels, x))) for x in (listed, by_folder)))


def test_a_failed_export_does_not_block_the_next(attack, tmp_path, disk):
    disk.room = 0
    with pytest.raises(OSError, match=r"cannot write .*a\.pt2"):
        export(attack, tmp_path / "a.pt2")
    assert not os.listdir(tmp_path)
