"""Tells whether a weight has been written to, without reading it.

A tensor's version misses writes through `.data`. A storage that is marked copy-on-write loses the mark at any
request for its writable address, and with no second owner nothing is copied.
"""

import threading
import weakref
from collections.abc import Hashable, Sequence
from pathlib import Path

import torch
from torch import Tensor, UntypedStorage, nn

_MAPPINGS = Path("/proc/self/maps")
_SOLE_USE = 2  # a storage's own Python object, and one tensor
_is_marked = torch._C._is_cow_tensor  # type: ignore[attr-defined]


class Stamp:
    """It lives until its storage is freed, or is found to have been written to."""


_stamps: weakref.WeakKeyDictionary[UntypedStorage, Stamp] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def identity(tensors: Sequence[Tensor]) -> Hashable | None:
    """Equal identities mean equal values, for as long as the stamps live. None if one of the tensors has no mark."""
    if not all(map(_is_marked, tensors)):
        return None
    return *map(torch._C._storage_id, tensors), *map(Tensor.storage_offset, tensors)  # type: ignore[attr-defined]


def stamp_of(tensor: Tensor) -> Stamp | None:
    """Marks the tensor. None if it could change unnoticed."""
    storage = tensor.untyped_storage()
    with _lock:
        if not _is_marked(tensor) or storage not in _stamps:
            _stamps.pop(storage, None)
            if _watch(tensor, storage):
                _stamps[storage] = Stamp()
        return _stamps.get(storage)


def _watch(tensor: Tensor, storage: UntypedStorage) -> bool:
    # Observers grow their vectors in place, which torch cannot do to marked memory.
    if (tensor.ndim < 2 and not isinstance(tensor, nn.Parameter)) or not tensor.numel() or storage.is_shared():
        return False
    # A NumPy view writes without asking. It leaves the storage fixed in size, and counts as a use.
    if not storage.resizable() and torch._C._storage_Use_Count(storage._cdata) > _SOLE_USE:
        return False
    if _mark(tensor):
        return True
    if not _is_private_file_mapping(storage.data_ptr()):
        return False
    # transformers leaves weights in the checkpoint's mapping, and torch can mark only memory that it allocated.
    storage._swap_data_ptr_(storage.clone())  # type: ignore[attr-defined]
    return _mark(tensor)


def _mark(tensor: Tensor) -> bool:
    try:
        torch._lazy_clone(tensor.detach())
    except RuntimeError:
        return False
    return True


def _is_private_file_mapping(address: int) -> bool:
    for line in _MAPPINGS.read_bytes().splitlines() if _MAPPINGS.exists() else ():
        span, permissions, _, _, inode, *_ = line.split()
        start, end = (int(each, 16) for each in span.split(b"-"))
        if start <= address < end:
            return permissions.endswith(b"p") and int(inode) != 0
    return False
