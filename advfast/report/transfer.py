"""The tables of transfer attacks."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from pathlib import PurePath
from statistics import fmean
from typing import TypeVar

from advfast.errors import InputError
from advfast.report.tables import Cell, Number, Table, aligned
from advfast.transfer.attacks import controls
from advfast.transfer.evaluation.results import Evaluation, Rate
from advfast.transfer.evaluation.summary import Setting, Summary, paired_test, summarise

Key = TypeVar("Key", bound=Hashable)
NOT_ADAPTED = "the attack did not adapt to the defence"
TOO_WEAK = "too weak to tell anything"


def _counted(rate: Rate | None) -> str:
    return "no labels" if rate is None else f"{rate.value:.1%} ({rate.hits}/{rate.total})"


def transfer_table(result: Evaluation) -> str:
    targeted = result.target is not None
    rows = [["victim", "clean accuracy", "ASR" if targeted else "under attack", "95% interval"]]
    for victim in result.victims:
        rate = victim.asr if targeted else victim.accuracy
        assert rate
        name = f"{victim.name} (white-box)" if victim.white_box else victim.name
        interval = "{:.1%} to {:.1%}".format(*rate.interval)
        rows.append([name, _counted(victim.clean_accuracy), _counted(rate), interval])
    facts = [result.method, *([f"recipe {result.recipe}"] if result.recipe else [])]
    prepared = f" ({result.surrogate_preprocessing})" if result.surrogate_preprocessing else ""
    facts += [f"surrogate {result.surrogate}{prepared}"]
    aim = result.target_name if result.per_image else f"{result.target} ({result.target_name})"
    facts += [f"target {aim}" if targeted else "untargeted"]
    facts += [
        f"eps {255 * result.eps:.0f}/255",
        *["victims in bf16"] * (result.precision != "fp32"),
    ]
    if result.defence != "none":
        facts += [f"defence {result.defence} ({'adapted to' if result.adapted else NOT_ADAPTED})"]
    mean = result.black_box_mean
    shown = "no such victim" if mean is None else f"{mean if targeted else 1 - mean:.1%}"
    lines = [f"{result.run}: {', '.join(facts)}", aligned(rows), f"black-box mean: {shown}"]
    if result.seconds_per_image is not None:
        lines.append(f"time to make an image: {1e3 * result.seconds_per_image:,.1f} ms")
    for victim in result.victims:
        lines += [f"{TOO_WEAK} about {victim.name}: {victim.too_weak}"] * bool(victim.too_weak)
    lines += filter(None, [_preprocessing([result])])
    if result.training_images:
        lines.append(f"not held out: it was trained on {result.training_images:,} of the images")
    if result.quality:
        lines.append("SSIM {ssim:.4f}, LPIPS {lpips:.4f}, L2 {l2:.2f}".format(**result.quality))
    return "\n".join(lines)


def _preprocessing(results: Iterable[Evaluation]) -> str:
    names: dict[str, dict[str, None]] = defaultdict(dict)
    for victim in (victim for result in results for victim in result.victims):
        if victim.preprocessing:
            names[str(victim.preprocessing)][victim.name] = None
    return "\n".join(f"preprocessing of {', '.join(own)}: {text}" for text, own in names.items())


def evaluation_text(results: Sequence[Evaluation]) -> str:
    """One result in full, or else the tables that compare them."""
    if len(results) == 1:
        return transfer_table(results[0])
    return "\n\n".join(table.text() for table in transfer_tables(summarise(results)))


def grouped(
    summaries: Iterable[Summary], key: Callable[[Setting], Key]
) -> dict[Key, list[Summary]]:
    groups = defaultdict(list)
    for summary in summaries:
        groups[key(summary.setting)].append(summary)
    return groups


def method_name(summary: Summary) -> str:
    setting = summary.setting
    twin = f"[{summary.evaluations[0].run}]" if setting.twin else ""
    return " ".join(filter(None, [setting.method, setting.recipe, twin]))


def training(setting: Setting) -> str:
    if setting.length is None:
        return ""
    amount, unit = setting.length
    return f"{amount:,.9g} {unit} on {setting.training_set}"


def scope(summary: Summary) -> str:
    """The images that a table or a plot is about."""
    first = summary.evaluations[0]
    bf16 = ", victims in bf16" if first.precision != "fp32" else ""
    folder = PurePath(first.data).name or first.data  # a page gets shared, so no whole paths
    return f"{len(first.victims[0].outcomes):,} images of {folder}{bf16}"


def main_rate(setting: Setting) -> tuple[str, str]:
    return ("asr", "AASR") if setting.targeted else ("accuracy", "Accuracy under untargeted attack")


_NAMING = ("surrogate", "method", "training", "targets")


def _naming(summary: Summary) -> list[Cell]:
    targets = " ".join(map(str, sorted(t for t in summary.targets if t is not None)))
    if summary.setting.per_image:
        targets = ", ".join(dict.fromkeys(result.target_name for result in summary.evaluations))
    seeds = f" × {len(summary.seeds)} seeds" if len(summary.seeds) > 1 else ""
    setting = summary.setting
    seen = " (not held out)" * any(result.training_images for result in summary.evaluations)
    trained = training(setting) + seen
    return [setting.surrogate, method_name(summary), trained, (targets or "none") + seeds]


def _percent(summary: Summary, victims: Sequence[str], rate: str) -> Number | None:
    if (mean := summary.mean(victims, rate)) is None:
        return None
    white_box = not set(victims) & set(summary.black_box)
    weak = all(trial.too_weak for name in victims for trial in summary.trials[name].values())
    spread = None if mean.spread is None else 100 * mean.spread
    success = mean.value if rate == "asr" else 1 - mean.value
    return Number(100 * mean.value, ".1f", spread, white_box, success, weak)


def _weak_note(rows: Sequence[Sequence[Cell]]) -> str:
    weak = any(getattr(cell, "too_weak", False) for row in rows for cell in row)
    return weak * (
        f" † is {TOO_WEAK}: the attack does no better than noise there, or fails on its own"
        " surrogate. `advfast audit` gives the robust accuracy."
    )


def transfer_tables(summaries: Sequence[Summary]) -> Iterator[Table]:
    for group in grouped(summaries, lambda s: (s.images, s.precision, s.targeted, s.eps)).values():
        where = f"at {255 * group[0].setting.eps:.0f}/255 on {scope(group[0])}"
        plain = [summary for summary in group if summary.setting.defence == "none"]
        if plain:
            yield _heat_map(plain, where)
        if len(plain) < len(group):
            yield _defences(group, where)
        if pairs := list(_paired(plain)):
            header = ["surrogate", "best method", "against", "difference", "p"]
            note = "Points of black-box success. A paired t-test over images, with no correction."
            yield Table(f"Paired tests {where}", header, pairs, 3, note)
        if any(result.quality for summary in plain for result in summary.evaluations):
            rows = [[*_naming(summary), *_quality(summary)] for summary in plain]
            note = "Means over images. LPIPS is on VGG-16; L2 is of images in [0, 1]."
            yield Table(f"Quality {where}", [*_NAMING, "SSIM", "LPIPS", "L2"], rows, 4, note)
    for group in grouped(summaries, lambda s: (s.images, s.precision)).values():
        if table := _clean_accuracy(group):
            yield table


def _heat_map(summaries: list[Summary], where: str) -> Table:
    rate, title = main_rate(summaries[0].setting)
    victims = list(dict.fromkeys(name for summary in summaries for name in summary.trials))
    rows = [
        [
            *_naming(summary),
            *(_percent(summary, [v], rate) for v in victims),
            _percent(summary, summary.black_box, rate),
            _milliseconds([summary]),
        ]
        for summary in summaries
    ]
    header = [*_NAMING, *victims, "black-box mean", "ms/image"]
    note = (
        "Means over the targets; ± is the standard deviation over seeds, * is white-box, and"
        " ms/image is the time to make one."
    )
    note += _weak_note(rows)
    prepared = _preprocessing(result for summary in summaries for result in summary.evaluations)
    note += "".join(f" The {line}." for line in prepared.splitlines())
    return Table(f"{title} (%) {where}", header, rows, 4, note)


def _milliseconds(summaries: Sequence[Summary]) -> Number | None:
    results = (result for summary in summaries for result in summary.evaluations)
    seconds = [e.seconds_per_image for e in results if e.seconds_per_image is not None]
    return Number(1e3 * fmean(seconds)) if seconds else None


def _defences(summaries: list[Summary], where: str) -> Table:
    rate, title = main_rate(summaries[0].setting)
    defences = list(dict.fromkeys(summary.setting.defence for summary in summaries))
    rows: list[list[Cell]] = []
    for group in grouped(summaries, lambda s: s._replace(defence="", adapted=False)).values():
        defended = [summary for summary in group if summary.setting.defence != "none"]
        for adapted, own in grouped(defended, lambda s: s.adapted).items():
            # Every column of a row is over the same victims.
            victims = own[0].black_box or list(own[0].trials)
            found = {s.setting.defence: s for s in group if s.setting.defence == "none" or s in own}
            cells = [
                _percent(found[name], victims, rate)
                if name in found and found[name].targets == own[0].targets
                else None
                for name in defences
            ]
            rows.append([*_naming(own[0]), "yes" if adapted else "no", *cells, _milliseconds(own)])
    note = (
        f"Means over the black-box victims, or * where there are none. Where adapted is no,"
        f" {NOT_ADAPTED}, so the defence may look stronger than it is."
    )
    note += _weak_note(rows)
    header = [*_NAMING, "adapted", *defences, "ms/image"]
    return Table(f"{title} (%) under defences {where}", header, rows, 5, note)


def _clean_accuracy(summaries: list[Summary]) -> Table | None:
    # It depends on the size that the images were cropped to, which is the surrogate's.
    found: dict[tuple[str, str], dict[str, Rate]] = defaultdict(dict)
    for result in (result for summary in summaries for result in summary.evaluations):
        for victim in result.victims:
            if victim.clean_accuracy:
                found[result.surrogate, victim.name][result.defence] = victim.clean_accuracy
    defences = list(dict.fromkeys(name for rates in found.values() for name in rates))
    rows: dict[tuple[Cell, ...], None] = {}
    for (_, name), rates in found.items():
        cells = [Number(100 * rates[d].value) if d in rates else None for d in defences]
        rows[(name, *cells)] = None
    title = f"Clean accuracy (%) by defence on {scope(summaries[0])}"
    return Table(title, ["victim", *defences], list(rows)) if rows else None


def _quality(summary: Summary) -> list[Cell]:
    known = {(e.target, e.seed): e.quality for e in summary.evaluations if e.quality}.values()
    forms = {"ssim": ".4f", "lpips": ".4f", "l2": ".2f"}
    return [
        Number(fmean(q[name] for q in known), form) if known else None
        for name, form in forms.items()
    ]


def _paired(summaries: list[Summary]) -> Iterator[list[Cell]]:
    for surrogate, group in grouped(summaries, lambda s: s.surrogate).items():
        attacks = [s for s in group if s.setting.method not in controls.METHODS]
        means = [(mean.value, summary) for summary in attacks if (mean := summary.mean())]
        if not means:
            continue
        _, best = max(means, key=lambda pair: pair[0])
        for other in group:
            try:
                test = None if other is best else paired_test(best, other)
            except InputError:  # other targets or victims
                continue
            if test:
                names = (f"{method_name(s)} {training(s.setting)}".strip() for s in (best, other))
                yield [
                    surrogate,
                    *names,
                    Number(100 * test.difference),
                    Number(test.p_value, ".2g"),
                ]
