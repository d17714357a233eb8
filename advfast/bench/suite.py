"""Cases by name, as the command line gives them."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from advfast.bench import attacks, hamming, models, ops, plain_attacks, regenet, training
from advfast.bench.case import Case, Device
from advfast.errors import InputError
from advfast.transfer.methods.registry import METHODS

_OPS = (ops.smooth_project, ops.sic_views, ops.cosine_loss, ops.projected_step, ops.copy)
_CASES: dict[str, Sequence[Callable[..., Case]]] = {
    "ops": _OPS,
    **{op.__name__: [op] for op in _OPS},
    "freeze": [models.freeze],
    **{method: [partial(attacks.iterative, method=method)] for method in plain_attacks.NAMES},
    "generate": [attacks.generate],
    "regenet": [regenet.regenet_queries, regenet.regenet_step],
    "map": [hamming.mean_average_precision],
    "search": [hamming.search],
    **{method: [partial(training.step, method=method)] for method in METHODS},
}


def cases(names: Sequence[str], device: Device = None, **settings: Any) -> list[partial[Case]]:
    """What makes each case, with those of `settings` that it has. `surrogate` is also `model`."""
    if unknown := set(names) - _CASES.keys():
        raise InputError(f"there is no case {min(unknown)!r}: choose from {', '.join(_CASES)}")
    found, unused = [], set(settings)
    for make in (make for name in names for make in _CASES[name]):
        keywords = {
            "surrogate" if keyword == "model" else keyword: keyword
            for keyword in inspect.signature(make).parameters
        }
        taken = settings.keys() & keywords.keys()
        found.append(partial(make, device, **{keywords[name]: settings[name] for name in taken}))
        unused -= taken
    if unused:
        raise InputError(f"{', '.join(names)} has no setting {min(unused)!r}")
    return found
