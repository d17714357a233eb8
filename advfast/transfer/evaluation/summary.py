"""Evaluations taken together: means over targets and seeds, and tests between methods."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import NamedTuple

import numpy as np
from scipy.stats import ttest_1samp

from advfast.errors import InputError
from advfast.transfer.evaluation.results import Evaluation, VictimResult


class Setting(NamedTuple):
    """What evaluations share when only their target, seed or victims differ."""

    images: str
    precision: str
    targeted: bool
    per_image: bool
    surrogate: str
    method: str
    recipe: str
    training_set: str
    length: tuple[float, str] | None
    eps: float
    defence: str
    adapted: bool
    twin: int  # above 0 where another run has the same setting, target and seed


class Mean(NamedTuple):
    value: float
    spread: float | None  # the standard deviation over seeds, where there are several


@dataclass(frozen=True)
class Summary:
    setting: Setting
    evaluations: list[Evaluation]
    trials: dict[
        str, dict[tuple[int | str | None, int], VictimResult]
    ]  # by victim, then target and seed

    @property
    def targets(self) -> set[int | str | None]:
        return {result.target for result in self.evaluations}

    @property
    def seeds(self) -> set[int]:
        return {result.seed for result in self.evaluations}

    @property
    def black_box(self) -> list[str]:
        return [
            name for name, by in self.trials.items() if not any(v.white_box for v in by.values())
        ]

    def mean(self, victims: Sequence[str] | None = None, rate: str = "asr") -> Mean | None:
        """AASR, or another of a victim's rates, by default over the black-box victims.

        None where one of them lacks a target or a seed that the others have.
        """
        victims = self.black_box if victims is None else victims
        cells = {(result.target, result.seed) for result in self.evaluations}
        if not victims or any(self.trials.get(name, {}).keys() != cells for name in victims):
            return None
        by_target: dict[int | str | None, dict[int, float]] = defaultdict(dict)
        for target, seed in cells:
            rates = [getattr(self.trials[name][target, seed], rate) for name in victims]
            if None in rates:
                return None
            by_target[target][seed] = fmean(found.value for found in rates)
        value = fmean(fmean(seeds.values()) for seeds in by_target.values())
        if len(self.seeds) < 2 or len(cells) < len(self.seeds) * len(by_target):
            return Mean(value, None)
        per_seed = (fmean(seeds[seed] for seeds in by_target.values()) for seed in self.seeds)
        return Mean(value, stdev(per_seed))


def summarise(evaluations: Iterable[Evaluation]) -> list[Summary]:
    """One summary for each setting, in the order in which they first appear.

    A run's later result replaces its earlier one on the same victim.
    """
    summaries: dict[Setting, Summary] = {}
    runs: dict[object, dict[str, int]] = defaultdict(dict)
    for result in evaluations:
        own = {name: getattr(result, name) for name in Setting._fields if hasattr(result, name)}
        twins = runs[(*own.values(), result.target, result.seed)]
        twin = twins.setdefault(result.run, len(twins))
        setting = Setting(targeted=result.target is not None, twin=twin, **own)
        summary = summaries.setdefault(setting, Summary(setting, [], {}))
        summary.evaluations.append(result)
        for victim in result.victims:
            summary.trials.setdefault(victim.name, {})[result.target, result.seed] = victim
    return list(summaries.values())


class PairedTest(NamedTuple):
    difference: float  # the first's success rate minus the second's
    p_value: float
    images: int


def paired_test(first: Summary, second: Summary) -> PairedTest:
    """A two-sided paired t-test over images, on success at the black-box victims that both have.

    An image's success is its mean over those victims, the targets and the seeds.
    """
    victims = [name for name in first.black_box if name in second.black_box]
    if first.setting.images != second.setting.images or first.targets != second.targets:
        raise InputError("a paired test needs the same images and targets")
    if first.mean(victims) is None or second.mean(victims) is None:
        raise InputError("a paired test needs black-box victims that both methods met in full")
    differences = (_successes(first, victims) - _successes(second, victims)).compressed()
    if len(differences) < 2:
        raise InputError("a paired test needs at least two images")
    mean = float(differences.mean())
    if np.ptp(differences) < 1e-12:  # no variance, so only the sign test is left
        p_value = 2.0 ** (1 - len(differences)) if abs(mean) > 1e-12 else 1.0
    else:
        p_value = float(ttest_1samp(differences, 0).pvalue)
    return PairedTest(mean, p_value, len(differences))


def _successes(summary: Summary, victims: list[str]) -> np.ma.MaskedArray:
    by_target = defaultdict(list)
    for name in victims:
        for (target, _), victim in summary.trials[name].items():
            codes = np.frombuffer(victim.outcomes.encode(), np.uint8)
            by_target[target].append(np.ma.array(codes == ord("1"), mask=codes == ord("-")))
    return np.ma.stack([np.ma.stack(rows).mean(0) for rows in by_target.values()]).mean(0)
