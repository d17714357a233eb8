"""The generators that the authors of TTP, M3D and CDA published, as runs."""

from pathlib import Path

import torch

from advfast.errors import InputError
from advfast.models.classifier import ClassifierLike, FrozenClassifier
from advfast.models.weights import load_weights
from advfast.training import ranks
from advfast.training.run import check_empty, new_run
from advfast.transfer.attacks.trained import IMPORTED, KIND, Attack
from advfast.transfer.generator.model import Generator
from advfast.transfer.methods.recipes import RECIPES
from advfast.transfer.surrogates import describe
from advfast.transfer.targets import target_index

METHODS = ("ttp", "m3d", "cda")


def import_checkpoint(
    method: str,
    file: str | Path,
    *,
    target: int | str | None,
    surrogate: ClassifierLike,
    out: str | Path,
) -> Attack:
    """Make a run of `file`, which records neither its `target` nor its `surrogate`."""
    method, out, cpu = method.lower(), Path(out), torch.device("cpu")
    if method not in METHODS:
        raise InputError(f"method must be one of {', '.join(METHODS)}, not {method!r}")
    ranks.check_single("an import")
    check_empty(out)
    recipe = RECIPES[method]["paper"]
    model = FrozenClassifier(surrogate, cpu)
    if model.channels != 3:
        raise InputError(f"the published generators take RGB images, unlike {model.name}")
    with torch.device("meta"):
        generator = Generator(recipe, model.size)
    generator.to_empty(device=cpu)
    assert generator.network
    load_weights(generator.network, Path(file), f"a published {method} generator")
    record = {
        "method": method,
        "recipe_title": IMPORTED,
        "recipe": recipe.record(),
        "seed": 0,
        "target": target_index(target, model.classes),
        "classes": model.classes,
        "size": model.size,
        "surrogate": describe(model),
        "data": None,
    }
    with new_run(out, KIND, record) as run:
        run.finish(generator.state_dict())
    return Attack(out)
