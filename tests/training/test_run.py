import pytest
import torch

from advfast.errors import InputError
from advfast.training.run import new_run, open_run


def write(folder, value=1.0):
    with new_run(folder, "toy", {"value": value}) as run:
        run.log({"step": 1})
        run.finish({"weight": torch.tensor([value])})


def read(folder, kind="toy"):
    with open_run(folder, kind) as (settings, weights):
        return settings["value"], weights["weight"].item()


def test_a_finished_run_is_never_overwritten(tmp_path):
    write(tmp_path)
    with pytest.raises(InputError, match="finished run"):
        write(tmp_path, 2.0)
    assert read(tmp_path) == (1, 1)


def test_an_unfinished_run_starts_again(tmp_path):
    with pytest.raises(FloatingPointError):
        write(tmp_path, float("inf"))
    with pytest.raises(InputError, match="not finished"):
        read(tmp_path)
    write(tmp_path, 2.0)
    assert read(tmp_path) == (2, 2)
    assert (tmp_path / "metrics.jsonl").read_text() == '{"step": 1}\n'


@pytest.mark.parametrize("name", ["notes.txt", "settings.json", "metrics.jsonl"])
def test_other_files_are_left_alone(tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(InputError, match="other files"):
        write(tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["{}"]


def test_a_second_writer_is_refused(tmp_path):
    with new_run(tmp_path, "toy", {}), pytest.raises(InputError, match="another process"):
        write(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("settings.json", '{"format_version": 2}', "newer advfast"),
        ("settings.json", '{"format_version": 1, "kind": "other"}', "not a toy run"),
        ("settings.json", '{"format_version": 1, "kind": "toy"}', "damaged"),
        ("settings.json", "{", "damaged"),
        ("weights.safetensors", "cut", "damaged"),
    ],
)
def test_unfit_runs_are_named(tmp_path, name, content, message):
    write(tmp_path)
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=message):
        read(tmp_path)
