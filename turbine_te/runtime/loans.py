"""Python objects whose memory an engine's workers still hold, and what must be done about them at a fork and at exit.

A worker of IREE lets go of one a moment after a call has returned, and takes the GIL to do so. If the interpreter has
begun to shut down by then, the process aborts, as it does if a daemon thread comes back from a call; so exit waits.
"""

import atexit
import ctypes
import os
import sys
import threading
import time
import weakref
from collections import deque

from iree.runtime._binding import disable_leak_checker

_PATIENCE = 1.0  # seconds
# These have no callback, which would run on the worker and could lose the GIL half-way. Only the latest can be pending.
_recent: deque[weakref.ref[object]] = deque(maxlen=1024)
_owners: weakref.WeakSet[object] = weakref.WeakSet()
_turns: "weakref.WeakSet[threading.Lock]" = weakref.WeakSet()
_exiting = threading.Event()


def expect_back(lent: object) -> None:
    """`lent` must have no owner but IREE once the caller is done with it."""
    _recent.append(weakref.ref(lent))


def lend_for_life(owner: object, lent: object) -> None:
    """IREE holds `lent` for as long as `owner` lives."""
    keep_past_the_end(owner)
    weakref.finalize(owner, expect_back, lent).atexit = False


def keep_past_the_end(owner: object) -> None:
    """If it is alive at exit, or in a forked child, where its workers are gone, it is left to the operating system."""
    _owners.add(owner)


def new_turn_lock() -> threading.Lock:
    """Exit waits for whoever holds it. Call `stop_if_exiting` once you do."""
    _turns.add(lock := threading.Lock())
    return lock


def stop_if_exiting() -> None:
    if _exiting.is_set() and threading.current_thread() is not threading.main_thread():
        raise SystemExit  # it ends a daemon thread quietly, as the interpreter is about to


def _abandon() -> None:
    for owner in list(_owners):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))


def _forget_workers() -> None:
    _abandon()
    _turns.clear()
    _recent.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_workers)


@atexit.register
def _wait_for_workers() -> None:
    _exiting.set()
    for lock in list(_turns):
        with lock:
            pass
    _abandon()  # so that no worker can be the last to hold what is still in use
    disable_leak_checker()  # the shared devices live as long as the process, and it would list them
    deadline = time.monotonic() + _PATIENCE
    while _is_worker_busy() and time.monotonic() < deadline:
        time.sleep(0.001)


def _is_worker_busy() -> bool:
    if any(lent() is not None for lent in list(_recent)):
        return True
    # Freeing a mapping or a tensor gives up the GIL half-way. Until it is done, the worker has a thread state.
    return bool(_recent and sys._current_exceptions().keys() - {thread.ident for thread in threading.enumerate()})
