"""Each setting is declared once, and reaches Python, the command line and studies."""

import inspect
import subprocess
import sys

import numpy as np
import pytest
import torch
import typer

from advfast import transfer
from advfast.cli import app
from advfast.errors import InputError
from advfast.retrieval import crossmodal
from advfast.settings.transfer import EvaluateSettings, TrainSettings

GOOD = {"data": "photos", "target": 1, "out": "run"}
COMMANDS = {
    "train": transfer.train,
    "evaluate": transfer.evaluate,
    "generate": transfer.generate,
    "export": transfer.export,
    "retrieval train": crossmodal.train,
    "retrieval evaluate": crossmodal.evaluate,
    "retrieval generate": crossmodal.generate,
    "retrieval attack": crossmodal.attack,
}


@pytest.mark.parametrize("words", COMMANDS)
def test_a_command_takes_what_its_function_takes(words):
    command = typer.main.get_command(app)
    for word in words.split():
        command = command.commands[word]
    options = {parameter.name for parameter in command.params} - {"as_json"}
    assert options == set(inspect.signature(COMMANDS[words]).parameters)


def test_values_as_people_give_them():
    typed = {"eps": "8/255", "betas": "0.5, 0.9", "sigma": "None", "loss": " CE", "steps": "3"}
    meant = {"eps": 8 / 255, "betas": (0.5, 0.9), "sigma": None, "loss": "ce", "steps": 3}
    assert TrainSettings.of(GOOD | typed).given().items() >= meant.items()
    assert TrainSettings.of(GOOD | {"steps": np.int32(3), "seed": torch.tensor(2)}).seed == 2
    for eps in ("0.5, 1/4", (0.5, "0.25"), np.array([0.5, 0.25]), torch.tensor([0.5, 0.25])):
        assert EvaluateSettings.of({"data": "d", "victims": "v", "eps": eps}).eps == [0.5, 0.25]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"steps": 1.5}, "steps must be a whole number, not 1.5"),
        ({"lr": "fast"}, "lr must be a number, not 'fast'"),
        ({"lr": float("nan")}, "lr must be a finite number, not nan"),
        ({"width": 300}, "width must be at most 256, not 300"),
        ({"seed": 2**64}, "seed must be below"),
        ({"eps": 16}, "eps is 16, but images lie in [0, 1]: did you mean 16/255?"),
        ({"epoch": 1}, "unknown setting 'epoch': did you mean epochs?"),
    ],
)
def test_a_mistake_is_named(change, message):
    with pytest.raises(InputError) as caught:
        TrainSettings.of(GOOD | change)
    assert str(caught.value).startswith(message)


def test_the_command_line_starts_without_torch():
    code = "import sys, advfast.cli; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
