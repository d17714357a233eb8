"""The tables and the curve of an audit."""

from advfast.report.plots import Plot
from advfast.report.tables import Cell, Number, Table
from advfast.robustness.results import AttackCount, Audit, eps_text
from advfast.transfer.evaluation.results import Rate

NORMS = {"linf": "L∞", "l2": "L2"}


def title(result: Audit) -> str:
    return f"{result.model} on {result.clean_accuracy.total:,} images of {result.data}"


def interval(rate: Rate) -> str:
    return "{:.1%} to {:.1%}".format(*rate.interval)


def accuracy_table(result: Audit) -> Table:
    def cells(rate: Rate) -> list[Cell]:
        percent = Number(100 * rate.value, ".2f", heat=1 - rate.value)
        return [percent, Number(rate.hits, ",d"), interval(rate)]

    rows = [["clean", *cells(result.clean_accuracy), None, None]]
    for budget in result.curve:
        counts = Number(budget.broken, ",d"), Number(budget.broken_in_8_bits, ",d")
        rows.append([eps_text(budget.eps), *cells(budget.robust_accuracy), *counts])
    header = [f"{NORMS[result.norm]} budget", "accuracy (%)", "right", "95% interval"]
    note = "Accuracy is for real-valued images. The last column still fools the model once saved."
    return Table(
        f"Robust accuracy of {title(result)}", [*header, "broken", "in 8 bits"], rows, 1, note
    )


def attack_table(result: Audit) -> Table:
    def broken(attacks: list[AttackCount]) -> Number | None:
        count, attacked = sum(x.broken for x in attacks), sum(x.attacked for x in attacks)
        return Number(count, ",d", heat=count / attacked) if attacks else None

    rows: list[list[Cell]] = []
    for name in dict.fromkeys(x.name for budget in result.curve for x in budget.attacks):
        own = [[x for x in budget.attacks if x.name == name] for budget in result.curve]
        every = [x for attacks in own for x in attacks]
        totals = Number(sum(x.attacked for x in every), ",d"), Number(sum(x.seconds for x in every))
        rows.append([name, *map(broken, own), *totals])
    budgets = [f"at {eps_text(budget.eps)}" for budget in result.curve]
    note = "Each attack takes only images that earlier attacks and smaller budgets have left."
    header = ["attack", *budgets, "attacked", "seconds"]
    return Table(f"Which attack broke how many on {result.model}", header, rows, 1, note)


def method(result: Audit) -> str:
    draws = f", means over {result.draws} draws" * (result.draws > 1)
    return (
        f"{result.schedule} schedule, first searches in {result.precision}, confirmed in fp32"
        f"{draws}, seed {result.seed}"
    )


def curve_plot(result: Audit) -> Plot:
    in_levels = result.norm == "linf" and all("/" in eps_text(b.eps) for b in result.curve)
    scale, rates = 255 if in_levels else 1, {0.0: result.clean_accuracy}
    rates |= {budget.eps: budget.robust_accuracy for budget in result.curve}
    points = [(scale * eps, 100 * rate.value) for eps, rate in rates.items()]
    band = [(100 * low, 100 * high) for low, high in (rate.interval for rate in rates.values())]
    x = f"{NORMS[result.norm]} budget{' × 255' * in_levels}"
    return Plot("Accuracy by budget", x, "accuracy (%)", {"with 95% intervals": points}, band)


def audit_text(result: Audit) -> str:
    """The answer comes last, where a terminal leaves it in view."""
    facts = f"{result.preprocessing}; {method(result)}"
    findings = [f"{finding.name}: {finding.text}" for finding in result.findings]
    return "\n\n".join(
        [attack_table(result).text(), facts, *findings, accuracy_table(result).text()]
    )
