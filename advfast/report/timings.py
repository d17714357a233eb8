"""A benchmark's timings as a table."""

from collections.abc import Sequence

from advfast.bench import Timing
from advfast.report.tables import Number, Table


def timing_table(timings: Sequence[Timing]) -> Table:
    """For the contenders of one case. A ratio above 1 is slower than advfast."""
    ours = next((timing.seconds for timing in timings if timing.contender == "advfast"), None)
    rows = [
        [
            timing.contender,
            Number(1e3 * timing.seconds, ",.3f"),
            None if ours is None else Number(timing.seconds / ours, ".2f"),
            Number(timing.peak_bytes / 1e6, ",.1f"),
            Number(timing.call_bytes / 1e6, ",.1f"),
            None if timing.gb_per_second is None else Number(timing.gb_per_second, ",.1f"),
        ]
        for timing in timings
    ]
    return Table(timings[0].case, ["", "ms", "Ratio", "Peak MB", "MB a call", "GB/s"], rows)
