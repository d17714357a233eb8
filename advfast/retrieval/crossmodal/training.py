"""`train`: a hashing model, or ReGeNet against a model."""

from collections.abc import Callable
from typing import Any

from advfast.data.training import pick_decoder
from advfast.errors import InputError
from advfast.retrieval.crossmodal import hashing
from advfast.retrieval.crossmodal.generators import ReGeNet
from advfast.retrieval.crossmodal.opening import open_pairs
from advfast.retrieval.crossmodal.plan import Plan, make_plan
from advfast.retrieval.crossmodal.regenet import choose_recipe, train_regenet
from advfast.settings.base import keywords
from advfast.settings.retrieval import (
    ReGeNetChanges,
    TrainHashingSettings,
    TrainReGeNetSettings,
    TrainRetrievalSettings,
)
from advfast.settings.training import Length
from advfast.training.hardware import pick_device
from advfast.training.job import Schedule
from advfast.training.run import check_unused


@keywords(TrainRetrievalSettings)
def train(method: str, **options: Any) -> Any:
    """Train a `HashingModel` by "dcmh" or "cmhh", or a `ReGeNet` against `model` by "regenet".

    They take the training rows of `data`, by default for 100 and 50 epochs. An unfinished run in
    `out` is resumed.
    """
    method = method.lower()
    if method not in (*hashing.LOSSES, "regenet"):
        raise InputError(f"method must be {', '.join(hashing.LOSSES)} or regenet, not {method!r}")
    kind = TrainReGeNetSettings if method == "regenet" else TrainHashingSettings
    if foreign := TrainRetrievalSettings.of(options).given().keys() - kind.model_fields.keys():
        raise InputError(f"{method} has no setting {min(foreign)}")
    settings = kind.of(options)
    check_unused(settings.out)
    if isinstance(settings, TrainHashingSettings):
        return hashing.train_hashing(method, open_pairs(settings), settings)
    if settings.model is None:
        raise InputError("regenet needs a model to train against")
    return regenet_training(settings)(make_plan(settings.model, settings, [method]))


def regenet_training(settings: Any) -> Callable[[Plan], ReGeNet]:
    """Check the settings at once, and return what trains."""
    recipe = choose_recipe(settings.given(ReGeNetChanges), settings.out)
    schedule = Schedule(settings.length(Length(50)), recipe.batch_size, settings, settings.progress)
    decoder = pick_decoder(pick_device(settings.device), settings.decoder)

    def run(plan: Plan) -> ReGeNet:
        target, out = plan.target, settings.out
        train_regenet(target, plan.budgets, recipe, schedule, out, settings.seed, decoder, plan.aim)
        return ReGeNet(out, target.device, settings.precision)

    return run
