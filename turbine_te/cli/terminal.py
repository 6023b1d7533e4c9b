"""What the commands show besides their results. It goes to standard error."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


@contextmanager
def step(title: str) -> Iterator[None]:
    """Names a long step. On a terminal its time counts up."""
    from tqdm import tqdm  # only export has long steps, and a deployment need not have it

    if not sys.stderr.isatty():
        note(f"{title} ...")
        yield
        return
    done = threading.Event()
    with tqdm(desc=title, bar_format="{desc} ... {elapsed}") as bar:

        def count() -> None:
            while not done.wait(1):
                bar.refresh()

        (counter := threading.Thread(target=count)).start()
        try:
            yield
        finally:
            done.set()
            counter.join()


def size_text(count: float) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count} B"
