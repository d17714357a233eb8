"""The output folder of an attack, which can be resumed until it holds results.json."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from advfast.results import write_result
from advfast.retrieval.crossmodal.results import AttackResult
from advfast.training import ranks
from advfast.training.run import PARTIAL, check_empty, check_unused, locked

QUERIES, RESULTS, PICTURE = "queries", "results.json", "top-results.png"
_SCORING = ".advfast.scoring"  # marks queries/ as unfinished output, which is safe to delete


def check_open(folder: Path, trains: bool) -> None:
    """Refuse a folder that holds a finished attack, or the user's own files."""
    own = (_SCORING, QUERIES) if (folder / _SCORING).exists() else ()
    if not trains or (folder / RESULTS).exists() or ((folder / QUERIES).exists() and not own):
        check_empty(folder, own)
    if trains:
        check_unused(folder, may_be_finished=True)


@contextmanager
def scoring_in(folder: Path, trains: bool) -> Iterator[Callable[[AttackResult], None]]:
    """Lock the folder and delete any unfinished queries. Yield a function to save the result."""

    def save(result: AttackResult) -> None:
        with ranks.together():
            if ranks.is_first():
                write_result(folder / RESULTS, result, PARTIAL)
                (folder / _SCORING).unlink()

    with ExitStack() as stack:
        with ranks.together():
            if ranks.is_first():
                writer = stack.enter_context(locked(folder))
                check_open(folder, trains)  # another process may have finished meanwhile
                if (folder / QUERIES).exists():
                    shutil.rmtree(folder / QUERIES)
                writer.write(_SCORING, b"")
        yield save
