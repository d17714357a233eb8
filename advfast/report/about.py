"""What a page's figures were measured with."""

import platform
from collections.abc import Sequence
from importlib.metadata import version

from advfast.report.audit import method, title
from advfast.report.tables import Table
from advfast.robustness.results import Audit
from advfast.transfer.evaluation.results import Evaluation


def about_tables(audits: Sequence[Audit], evaluations: Sequence[Evaluation]) -> list[Table]:
    now = version("advfast"), version("torch"), platform.python_version()
    versions = [[f"audit of {title(a)}", method(a), *a.versions.values()] for a in audits]
    versions.append(["this page", "", *now])
    prepared = [(a.model, "audited", f"{a.preprocessing}, fit by {a.fit}") for a in audits]
    for result in evaluations:
        if result.surrogate_preprocessing:
            prepared.append((result.surrogate, "surrogate", str(result.surrogate_preprocessing)))
        victims = (victim for victim in result.victims if victim.preprocessing)
        prepared += [(victim.name, "victim", str(victim.preprocessing)) for victim in victims]
    tables = [
        Table("Versions", ["of", "settings", "advfast", "torch", "Python"], versions, 5),
        Table("Preprocessing", ["model", "role", "images"], list(dict.fromkeys(prepared)), 3),
    ]
    return [table for table in tables if table.rows]
