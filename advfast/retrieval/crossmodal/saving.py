"""Adversarial queries as files, and as items to show."""

import io
import json
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from advfast.data.images import write_png
from advfast.data.pairs import Pairs
from advfast.ops.precision import ieee_fp32
from advfast.ops.quantise import host_bytes
from advfast.pictures import save_grid
from advfast.retrieval.crossmodal.budgets import Budget, Replacements, Words
from advfast.retrieval.crossmodal.inputs import OTHER, Batch
from advfast.retrieval.crossmodal.losses import share_a_label
from advfast.retrieval.crossmodal.results import TASKS, AttackResult, TopResults
from advfast.retrieval.crossmodal.target import Target
from advfast.storage import write_whole

SHOWN = 5


def _words(pairs: Pairs, chosen: Tensor) -> list[str]:
    columns = chosen.nonzero()[:, 0].tolist()
    return [pairs.vocabulary[i] if pairs.vocabulary else f"column {i}" for i in columns]


def word_changes(pairs: Pairs, clean: Tensor, adversarial: Tensor) -> dict[str, list[str]]:
    return {
        "added": _words(pairs, adversarial > clean),
        "removed": _words(pairs, adversarial < clean),
    }


class QueryWriter:
    """Images go to `stem/<row>.png`, vectors to `stem.npz` and changed words to `stem.jsonl`."""

    def __init__(self, stem: Path, pairs: Pairs, budget: Budget) -> None:
        self.stem, self.pairs, self.budget = stem, pairs, budget
        self._vectors: list[tuple[np.ndarray, np.ndarray]] = []
        self._lines: list[str] = []
        self._paths: list[Path] = []

    def add(self, rows: np.ndarray, clean: Batch, adversarial: Batch) -> None:
        if adversarial.ndim == 4:
            pixels = host_bytes(adversarial).permute(0, 2, 3, 1)
            for row, image in zip(rows, pixels.numpy(), strict=True):
                write_png(path := self.stem / f"{row}.png", image)
                self._paths.append(path)
            return
        records: list[dict[str, Any]] = []
        if isinstance(adversarial, Tensor):
            self._vectors.append((rows, adversarial.cpu().numpy()))
        if isinstance(self.budget, Replacements):
            found = zip(
                adversarial.tolist(), self.budget.wording.changes(clean, adversarial), strict=True
            )
            records = [{"text": text, "replaced": changes} for text, changes in found]
        elif isinstance(self.budget, Words):
            records = [word_changes(self.pairs, *x) for x in zip(clean, adversarial, strict=True)]
        for row, record in zip(rows.tolist(), records, strict=False):
            self._lines.append(json.dumps({"row": row} | record, ensure_ascii=False) + "\n")

    def close(self) -> list[Path]:
        """Return all the files."""
        if self._vectors:
            rows, queries = map(np.concatenate, zip(*self._vectors, strict=True))
            np.savez_compressed(content := io.BytesIO(), rows=rows, queries=queries)
            self._write(".npz", content.getvalue())
        if self._lines:
            self._write(".jsonl", "".join(self._lines).encode(errors="backslashreplace"))
        return self._paths

    def _write(self, suffix: str, content: bytes) -> None:
        write_whole(path := self.stem.with_suffix(suffix), content)
        self._paths.append(path)


def _shown(target: Target, modality: str, row: int, x: Batch = None) -> Tensor | str:
    pairs = target.pairs
    if modality == "text" and pairs.captions:
        return pairs.captions[row]
    (x,) = next(target.load(modality, [[row]])) if x is None else x
    if x.dim() == 3:
        return x.cpu()
    if modality == "text" and pairs.bag_of_words:
        return ", ".join(_words(pairs, x > 0.5))
    return f"{modality} {'features' if x.is_floating_point() else 'tokens'} of row {row}"


@ieee_fp32()
def examples(
    target: Target, modality: str, budget: Budget, row: int, adversarial: Batch, method: str
) -> list[TopResults]:
    """The top results for the query of `row`, and for `adversarial`, a batch of one."""
    pairs, (clean,) = target.pairs, target.load(modality, [[row]])
    change = f"values moved by ≤ {budget}"
    if isinstance(budget, Words):
        added, removed = word_changes(pairs, clean[0], adversarial[0]).values()
        change = " ".join([f"+{w}" for w in added] + [f"−{w}" for w in removed])
    elif isinstance(budget, Replacements):
        (changes,) = budget.wording.changes(clean, adversarial)
        change = " ".join(f"{each['old']}→{each['new']}" for each in changes)

    def top(x: Batch, title: str, note: str = "") -> TopResults:
        results = []
        for found in target.nearest(modality, target.exact[modality](x), SHOWN)[0]:
            classes = ", ".join(pairs.classes[i] for i in pairs.labels[found].nonzero()[0])
            relevant = bool(share_a_label(target.labels([found]), target.labels([row])))
            results.append((_shown(target, OTHER[modality], found), classes, relevant))
        query = _shown(target, modality, row, x)
        return TopResults(title, f"{note}{query}" if isinstance(query, str) else query, results)

    return [top(clean, "clean query"), top(adversarial, f"after {method}", f"[{change}] ")]


def save_top_results(path: Path, result: AttackResult) -> None:
    """A row for each query, before and after the attack: the query, then what it retrieves."""
    rows = [
        [(example.query, f"{TASKS[task.modality]}, {example.title}")]
        + [
            (item, f"{'✓' if good else '✗'} {classes:.24}")
            for item, classes, good in example.results
        ]
        for task in result.tasks
        for example in task.examples
    ]
    widest = max(map(len, rows))  # without labels, the two sides of the database may differ
    save_grid(path, [row + [("", "")] * (widest - len(row)) for row in rows], inches=1.9)
