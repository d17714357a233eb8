"""Models and data, from any of the ways in which a call may name them."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from advfast.data.pairs import Pairs, load_pairs
from advfast.data.table import plain_name
from advfast.errors import InputError
from advfast.models.hugging_face import loading
from advfast.retrieval.crossmodal.clip import load_clip
from advfast.retrieval.crossmodal.encoders import Encoders
from advfast.retrieval.crossmodal.generators import ReGeNet
from advfast.retrieval.crossmodal.hashing import HashingModel
from advfast.settings.retrieval import PairsSettings
from advfast.training.run import SETTINGS
from advfast.user_code import distinct, names_object, resolved

ModelLike = str | Path | HashingModel | Encoders


def _built(given: Any) -> Any:
    """What `FILE.py:NAME` stands for. A function or a class is called."""
    if not names_object(given):
        return given
    found = resolved(given)
    try:
        return found() if inspect.isfunction(found) or inspect.isclass(found) else found
    except InputError:
        raise
    except Exception as error:  # the user's own code may raise anything
        raise InputError(f"{given} fails when it is called: {error!r}") from error


def _model(given: Any) -> HashingModel | Encoders:
    model = _built(given)
    if isinstance(model, Encoders) and model.name == Encoders.name and model is not given:
        return replace(model, name=str(given))
    if isinstance(model, HashingModel | Encoders):
        return model
    if not isinstance(model, str | Path):
        raise InputError(
            "a model is Encoders(image, text), a hashing model's folder or a CLIP-like model's"
            f" name, not a {type(model).__name__}"
        )
    path = Path(model)
    on_hub = isinstance(model, str) and len(path.parts) == 2 and not path.parent.exists()
    if (path / SETTINGS).exists() or not (on_hub or (path / "config.json").exists()):
        return HashingModel(path)
    with loading(str(model)):
        return load_clip(str(model))


def open_pairs(
    settings: PairsSettings,
    vocabulary: Sequence[str] | None = None,
    stored: Mapping[str, Any] | None = None,
) -> Pairs:
    """`stored` is a run's `split` and `seed`, which hold unless the settings have their own."""
    data = _built(settings.data)
    if not isinstance(data, Pairs):
        own = settings.given().keys() & {"split", "split_seed"} or not stored
        split = {"split": settings.split, "seed": settings.split_seed} if own else stored
        return load_pairs(data, vocabulary=vocabulary, **split or {})
    if settings.split is not None:
        raise InputError("these pairs are split already")
    return data


def open_systems(
    model: Any, settings: Any, regenet: ReGeNet | None
) -> tuple[list[Encoders], Pairs]:
    """The model and then any victims, with the pairs as a stored run was trained on them."""
    models = [_model(given) for given in (model, *(getattr(settings, "victims", None) or ()))]
    stored = [each for each in models if isinstance(each, HashingModel)]
    lead = stored[0] if stored else regenet
    pairs = open_pairs(settings, lead.vocabulary, lead.split) if lead else open_pairs(settings)
    for each in stored:
        each.pairs(pairs)
    first, *others = (x.encoders if isinstance(x, HashingModel) else x for x in models)
    stated = {key: getattr(settings, key) for key in ("threshold", "outputs")}
    encoders = [replace(first, **{k: v for k, v in stated.items() if v is not None}), *others]
    names = distinct([each.name for each in encoders])
    return [replace(each, name=name) for each, name in zip(encoders, names, strict=True)], pairs


def target_class(pairs: Pairs, target: int | str | None) -> int | None:
    """The column of a class that is given by its name, or by its id where classes are numbered."""
    if target is None:
        return None
    if not pairs.classes:
        raise InputError("a target is a label, and these pairs have none")
    names = [plain_name(name) for name in pairs.classes]
    exact = [column for column, name in enumerate(pairs.classes) if name == target]
    close = [
        names.index(x) for x in map(plain_name, (f"{target}", f"class {target}")) if x in names
    ]
    if not (exact or close) or str(target).startswith("-"):
        raise InputError(f"the target {target!r} is none of {', '.join(pairs.classes):.300}")
    column = (exact or close)[0]
    parts = {"training rows": pairs.train, "database": pairs.database}
    for part, rows in parts.items():
        if not pairs.labels[rows, column].any():
            raise InputError(f"the target {target!r} does not occur in the {part}")
    if pairs.labels[pairs.query, column].all():
        raise InputError(f"every query has the target {target!r} already")
    return column
