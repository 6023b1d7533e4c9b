"""Times several things by turns, so that a change in the machine's speed touches all alike."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

Key = TypeVar("Key")
_PAUSE = 0.15  # seconds for the last engine's workers to stop spinning
_TURN = 0.2  # seconds that one engine runs before the next


def time_interleaved(runs: Mapping[Key, Callable[[], Any]], rounds: int) -> dict[Key, float]:
    samples: dict[Key, list[float]] = {key: [] for key in runs}
    for _ in range(rounds):
        for key, run in runs.items():
            time.sleep(_PAUSE)
            if not samples[key] or samples[key][-1] < _TURN:  # a longer call warms itself up
                run()
            deadline = time.perf_counter() + _TURN
            while (start := time.perf_counter()) < deadline:
                run()
                samples[key].append(time.perf_counter() - start)
    return {key: statistics.median(times) for key, times in samples.items()}
