"""A benchmark's timings as a table."""

from collections.abc import Sequence
from statistics import median_high

from advfast.bench import Timing
from advfast.report.tables import Number, Table


def timing_table(timings: Sequence[Timing]) -> Table:
    """For the contenders of one case. A ratio above 1 is slower than advfast.

    Each range is from the least to the most over the processes. Ratios are taken within each.
    """
    ours = next((timing for timing in timings if timing.contender == "advfast"), None)

    def ratios(timing: Timing) -> list[float]:
        pairs = zip(timing.by_process, ours.by_process, strict=True) if ours else ()
        return [theirs / own for theirs, own in pairs]

    rows = [
        [
            timing.contender,
            Number(1e3 * timing.seconds, ",.3f"),
            _range([1e3 * seconds for seconds in timing.by_process], ",.3f"),
            Number(median_high(ratios(timing)), ".2f") if ours else None,
            _range(ratios(timing), ".2f"),
            Number(timing.peak_bytes / 1e6, ",.1f"),
            Number(timing.call_bytes / 1e6, ",.1f"),
            None if timing.gb_per_second is None else Number(timing.gb_per_second, ",.1f"),
        ]
        for timing in timings
    ]
    header = ["", "ms", "Range", "Ratio", "Range", "Peak MB", "MB a call", "GB/s"]
    return Table(timings[0].case, header, rows)


def _range(values: Sequence[float], form: str) -> str | None:
    return f"{min(values):{form}}–{max(values):{form}}" if len(values) > 1 else None
