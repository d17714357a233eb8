"""Results as plain-text tables."""

from collections.abc import Sequence

from advfast.transfer.results import Evaluation, Rate


def aligned(rows: Sequence[Sequence[str]], left: int = 1) -> str:
    """Columns with the first `left` flush left. Nothing is cut to fit, so no digit is lost."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join(
            cell.ljust(width) if index < left else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    ]
    return "\n".join([lines[0], "  ".join("-" * width for width in widths), *lines[1:]])


def _counted(rate: Rate | None) -> str:
    return "no labels" if rate is None else f"{rate.value:.1%} ({rate.hits}/{rate.total})"


def transfer_table(result: Evaluation) -> str:
    rows = [["victim", "clean accuracy", "ASR", "95% interval"]]
    for victim in result.victims:
        name = f"{victim.name} (white-box)" if victim.white_box else victim.name
        interval = "{:.1%} to {:.1%}".format(*victim.asr.interval)
        rows.append([name, _counted(victim.clean_accuracy), _counted(victim.asr), interval])
    mean = result.black_box_mean
    return (
        f"{result.run}: {result.method}, recipe {result.recipe}, surrogate {result.surrogate},"
        f" target {result.target} ({result.target_name}), eps {255 * result.eps:.0f}/255\n"
        f"{aligned(rows)}\nblack-box mean: {'no such victim' if mean is None else f'{mean:.1%}'}"
    )
