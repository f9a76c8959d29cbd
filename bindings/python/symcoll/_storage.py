"""Keeps a torch tensor's memory in place while a request uses it.

A reference to a tensor does not do that: `resize_` frees the memory under it.
"""

import sys
import weakref
from typing import Any


class _Pin:
    """Owns a storage's memory while it lives. The storage gets a view that cannot be resized."""

    __slots__ = ("__weakref__", "_owner", "_storage", "tensors")

    def __init__(self, torch: Any, storage: Any) -> None:
        self.tensors: list[tuple[Any, int]] = []
        self._storage = storage
        self._owner = torch._C._construct_storage_from_data_pointer(
            storage.data_ptr(), storage.device, storage.nbytes()
        )
        storage._swap_data_ptr_(self._owner)

    def __del__(self) -> None:
        storage = self._storage
        # `share_memory_` may have given the storage other memory meanwhile.
        if storage.data_ptr() != self._owner.data_ptr():
            return
        storage._swap_data_ptr_(self._owner)
        # A refused `resize_` has already changed the tensor's shape, so grow the storage to match.
        for tensor, count in self.tensors:
            if tensor.numel() > count and tensor.untyped_storage() is storage:
                needed = (tensor.storage_offset() + tensor.numel()) * tensor.itemsize
                if needed > storage.nbytes() and tensor.is_contiguous():
                    storage.resize_(needed)


def pin(array: Any) -> object:
    """Returns an object that keeps the memory of `array` where it is, until it is dropped."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(array, torch.Tensor):
        return None
    storage = array.untyped_storage()
    # Requests on views of one storage share its pin.
    held = storage.__dict__.get("_symcoll_pin", lambda: None)()
    if held is None:
        if not storage.resizable():
            return storage
        if not hasattr(storage, "_swap_data_ptr_"):
            # torch 2.11 can only forbid resizing permanently, as it does for `Tensor.numpy`.
            return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy()
        held = _Pin(torch, storage)
        storage._symcoll_pin = weakref.ref(held)
    held.tensors.append((array, array.numel()))
    return held
