"""Adversarial queries as files, and as items to show."""

import io
import json
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from advfast.data.images import write_png
from advfast.data.pairs import Pairs
from advfast.ops.precision import ieee_fp32
from advfast.ops.quantise import host_bytes
from advfast.pictures import save_grid
from advfast.retrieval.crossmodal.inputs import OTHER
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

    def __init__(self, stem: Path, pairs: Pairs, list_words: bool) -> None:
        self.stem, self.pairs, self.list_words = stem, pairs, list_words
        self._vectors: list[tuple[np.ndarray, np.ndarray]] = []
        self._lines: list[str] = []

    def add(self, rows: np.ndarray, clean: Tensor, adversarial: Tensor) -> None:
        if adversarial.dim() == 4:
            pixels = host_bytes(adversarial).permute(0, 2, 3, 1)
            for row, image in zip(rows, pixels.numpy(), strict=True):
                write_png(self.stem / f"{row}.png", image)
            return
        self._vectors.append((rows, adversarial.cpu().numpy()))
        if self.list_words:
            for row, *pair in zip(rows.tolist(), clean, adversarial, strict=True):
                record = {"row": row} | word_changes(self.pairs, *pair)
                self._lines.append(json.dumps(record, ensure_ascii=False) + "\n")

    def close(self) -> None:
        if self._vectors:
            rows, queries = map(np.concatenate, zip(*self._vectors, strict=True))
            np.savez_compressed(content := io.BytesIO(), rows=rows, queries=queries)
            write_whole(self.stem.with_suffix(".npz"), content.getvalue())
        if self._lines:
            write_whole(self.stem.with_suffix(".jsonl"), "".join(self._lines).encode())


def _shown(target: Target, modality: str, row: int, x: Tensor | None = None) -> Tensor | str:
    pairs = target.pairs
    if x is None:
        x = next(target.load(modality, [[row]]))[0]
    if x.dim() == 3:
        return x.cpu()
    if modality == "text" and pairs.captions:
        return pairs.captions[row]
    if modality == "text" and pairs.bag_of_words:
        return ", ".join(_words(pairs, x > 0.5))
    return f"{modality} features of row {row}"


@torch.no_grad()
@ieee_fp32()
def example(
    target: Target, modality: str, row: int, x: Tensor, title: str, note: str = ""
) -> TopResults:
    """The top results for `x`, a query made from `row`. `note` is put before a text query."""
    pairs, results = target.pairs, []
    for found in target.nearest(modality, target.exact[modality](x[None]), SHOWN)[0]:
        classes = ", ".join(pairs.classes[i] for i in pairs.labels[found].nonzero()[0])
        relevant = bool((pairs.labels[found] & pairs.labels[row]).any())
        results.append((_shown(target, OTHER[modality], found), classes, relevant))
    query = _shown(target, modality, row, x)
    return TopResults(title, f"{note}{query}" if isinstance(query, str) else query, results)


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
    save_grid(path, rows, inches=1.9)
