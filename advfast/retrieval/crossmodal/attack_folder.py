"""An attack's folder is finished once it holds results.json. Until then, it may be taken up."""

import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from advfast.retrieval.crossmodal.results import AttackResult
from advfast.training import ranks
from advfast.training.run import check_empty, check_unused, locked

QUERIES, RESULTS = "queries", "results.json"
_SCORING = ".advfast.scoring"  # says that the queries are those of an unfinished scoring


def check_open(folder: Path, trains: bool) -> None:
    """Refuse a finished attack, and files that no unfinished one has written."""
    own = (_SCORING, QUERIES) if (folder / _SCORING).exists() else ()
    if not trains or (folder / RESULTS).exists() or ((folder / QUERIES).exists() and not own):
        check_empty(folder, own)
    if trains:
        check_unused(folder, may_be_finished=True)


@contextmanager
def scoring_in(folder: Path, trains: bool) -> Iterator[Callable[[AttackResult], None]]:
    """Hold the folder, cleared of any earlier scoring. Yields the function that finishes it."""

    def save(result: AttackResult) -> None:
        with ranks.together():
            if ranks.is_first():
                writer.write(RESULTS, json.dumps(result.as_dict(), indent=2).encode())
                (folder / _SCORING).unlink()

    with ExitStack() as stack:
        with ranks.together():
            if ranks.is_first():
                writer = stack.enter_context(locked(folder))
                check_open(folder, trains)  # another process may have finished meanwhile
                if (folder / QUERIES).exists():
                    shutil.rmtree(folder / QUERIES)
                (folder / _SCORING).touch()
        yield save
