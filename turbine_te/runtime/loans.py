"""Python objects whose memory IREE's workers still hold.

A worker lets go of one a moment after a call has returned, and takes the GIL to do so. If the interpreter has begun to
shut down by then, the process aborts; so exit waits for them.
"""

import atexit
import ctypes
import time
import weakref
from collections import deque

from iree.runtime._binding import disable_leak_checker

_PATIENCE = 1.0  # seconds
# These have no callback, which would run on the worker and could lose the GIL half-way. Only the latest can be pending.
_recent: deque[weakref.ref[object]] = deque(maxlen=1024)
_owners: weakref.WeakSet[object] = weakref.WeakSet()


def expect_back(lent: object) -> None:
    """`lent` must have no owner but IREE once the caller is done with it."""
    _recent.append(weakref.ref(lent))


def lend_for_life(owner: object, lent: object) -> None:
    """IREE holds `lent` for as long as `owner` lives."""
    _owners.add(owner)
    weakref.finalize(owner, expect_back, lent).atexit = False


@atexit.register
def _wait_for_workers() -> None:
    # What is still in use is left to the operating system, so that no worker can be the last to hold it.
    for owner in list(_owners):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))
    disable_leak_checker()  # the shared devices live as long as the process, and it would list them
    deadline = time.monotonic() + _PATIENCE
    while any(lent() is not None for lent in list(_recent)) and time.monotonic() < deadline:
        time.sleep(0.001)
