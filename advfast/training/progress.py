"""Progress with the time left, on stderr."""

import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from advfast.training import ranks

_LOG_SECONDS = 30


def announce(text: str, show: bool = True) -> None:
    if show and ranks.is_first():
        print(text, file=sys.stderr)


@contextmanager
def progress_bar(
    title: str, show: bool = True, begun: float = 0.0
) -> Iterator[Callable[[float, str], None]]:
    """Yields update(share done, note). A terminal gets a bar, and a log a line now and then.

    `begun` is the share that was done before.
    """
    show = show and ranks.is_first()
    console = Console(stderr=True, quiet=not show, markup=False, highlight=False, soft_wrap=True)
    columns = (TextColumn(title, markup=False), BarColumn(), TextColumn("{task.description}"))
    start, logged = time.monotonic(), -float(_LOG_SECONDS)
    live = show and console.is_terminal
    with Progress(*columns, console=console, refresh_per_second=2, disable=not live) as bar:
        task = bar.add_task("", total=1)

        def update(done: float, note: str) -> None:
            nonlocal logged
            elapsed = time.monotonic() - start
            left = timedelta(seconds=round(elapsed * (1 - done) / max(done - begun, 1e-9)))
            text = f"{done:4.0%}  {note}" + f"  {left} left" * (done > begun)
            bar.update(task, completed=done, description=text)
            if not live and elapsed - logged >= _LOG_SECONDS * (done < 1):
                logged = elapsed if done < 1 else math.inf
                console.print(f"{title} {text}")

        yield update
