"""Values that are computed inside a region must not be used outside it."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def scope(*caches: object) -> Iterator[None]:
    """Afterwards, the dicts that the objects hold are as they were before."""
    saved = [(each, _copied(each)) for cache in caches for each in vars(cache).values() if isinstance(each, dict)]
    yield
    for now, then in saved:
        now.clear()
        now.update(then)


def _copied(table: dict[object, object]) -> dict[object, object]:
    return {key: dict(value) if isinstance(value, dict) else value for key, value in table.items()}
