"""Line plots, as PNG files."""

import io
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from matplotlib import rc_context
from matplotlib.figure import Figure

from advfast.report.transfer import grouped, main_rate, method_name, scope, training
from advfast.transfer.evaluation.summary import Summary

_DASHES = ("-", "--", ":", "-.")


@dataclass(frozen=True)
class Plot:
    title: str
    x: str
    y: str
    lines: Mapping[str, Sequence[tuple[float, float]]]
    band: Sequence[tuple[float, float]] = ()  # around the last line, in percent

    def png(self) -> bytes:
        with rc_context({"text.parse_math": False, "font.size": 9}):
            figure = Figure(figsize=(5.4, 3.2 + 0.17 * len(self.lines)), layout="constrained")
            axes, drawn = figure.subplots(), []
            for index, points in enumerate(self.lines.values()):
                x, y = zip(*sorted(points), strict=True)
                marker = "o" if len(x) < 30 else ""
                drawn += axes.plot(x, y, marker + _DASHES[index // 10 % 4], markersize=4)
            if self.band:
                low, high = zip(*self.band, strict=True)
                axes.fill_between(x, low, high, alpha=0.2, linewidth=0)
                axes.set_ylim(-2, 102)
            axes.set(xlabel=self.x, ylabel=self.y)
            axes.grid(alpha=0.3)
            axes.spines[["top", "right"]].set_visible(False)
            # The space keeps a name that starts with an underscore from being hidden.
            labels = [f" {name}" for name in self.lines]
            figure.legend(drawn, labels, loc="outside lower left", frameon=False, fontsize=8)
            figure.savefig(file := io.BytesIO(), format="png", dpi=130)
        return file.getvalue()


def transfer_plots(summaries: Sequence[Summary]) -> Iterator[Plot]:
    """Black-box success against the budget, and against the length of the training."""
    plain = [summary for summary in summaries if summary.setting.defence == "none"]
    for group in grouped(plain, lambda s: (s.images, s.precision, s.targeted)).values():
        y = f"{main_rate(group[0].setting)[1]}, black-box (%)"
        lines = {}
        for series in grouped(group, lambda s: s._replace(eps=0)).values():
            name = f"{_name(series[0])} {training(series[0].setting)}"
            lines[name] = _points(series, [255 * summary.setting.eps for summary in series])
        yield from _curves(f"Budget, on {scope(group[0])}", "eps × 255", y, lines)

        by_unit = grouped(group, lambda s: (s.eps, s.length[1] if s.length else ""))
        for (eps, unit), trained in by_unit.items():
            lines = {
                f"{_name(series[0])} on {series[0].setting.training_set}": _points(
                    series, [s.setting.length[0] for s in series if s.setting.length]
                )
                for series in grouped(
                    trained if unit else [], lambda s: s._replace(length=None)
                ).values()
            }
            title = f"Training length, at {255 * eps:.0f}/255 on {scope(group[0])}"
            yield from _curves(title, unit, y, lines)


def _name(summary: Summary) -> str:
    return f"{summary.setting.surrogate}: {method_name(summary)}"


def _points(series: list[Summary], xs: list[float]) -> list[tuple[float, float]]:
    """A line's points: those with the same victims and targets as the first."""
    first = series[0]
    means = [
        summary.mean(first.black_box, main_rate(first.setting)[0])
        if summary.targets == first.targets
        else None
        for summary in series
    ]
    return [(x, 100 * mean.value) for x, mean in zip(xs, means, strict=True) if mean]


def _curves(title: str, x: str, y: str, lines: dict[str, list[tuple[float, float]]]) -> list[Plot]:
    curves = {name: points for name, points in lines.items() if len(points) > 1}
    return [Plot(title, x, y, curves)] if curves else []
