"""Symmetric arrays."""

import math
import operator
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from symcoll import _native

if TYPE_CHECKING:
    import numpy.typing
    import torch

# Each type's DLPack code and bits.
ELEMENTS = {
    **{f"int{bits}": (0, bits) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (1, bits) for bits in (8, 16, 32, 64)},
    **{f"float{bits}": (2, bits) for bits in (16, 32, 64)},
    **{f"complex{bits}": (5, bits) for bits in (64, 128)},
    "bfloat16": (4, 16),
    "bool": (6, 8),
    "float8_e4m3fn": (10, 8),
    "float8_e5m2": (12, 8),
}
_BUILT_IN = {"int": "int64", "float": "float64", "complex": "complex128"}

Stream: TypeAlias = int | Callable[[], int]
"""A stream's handle, or a function that gives it at each call.

torch_npu needs `lambda: torch.npu.current_stream().npu_stream`: it queues operators on the host,
and reading the handle is what flushes them to the stream.
"""

CPU = (1, 0)
_DEVICE_TYPES = {"cpu": 1, "cuda": 2, "hip": 10, "npu": 12}


def layout(shape: int | Sequence[int], dtype: object) -> tuple[tuple[int, ...], str, int]:
    """Returns the checked shape, the name of a NumPy, torch or named dtype, and the bytes."""
    name = getattr(dtype, "__name__", str(dtype)).strip().lower().removeprefix("torch.")
    name = _BUILT_IN.get(name, name)
    if name not in ELEMENTS:
        raise TypeError(f"dtype must be one of {', '.join(ELEMENTS)}, not {dtype!r}")
    lengths = tuple(map(operator.index, shape if isinstance(shape, Sequence) else [shape]))
    size = math.prod(lengths) * ELEMENTS[name][1] // 8
    if not 0 <= size < 2**63 or any(length < 0 for length in lengths):
        raise ValueError(f"no array has the shape {lengths}")
    return lengths, name, size


def dlpack_device(device: object) -> tuple[int, int]:
    """The DLPack type and ordinal of "cpu", "cuda:N", "hip:N", "npu:N" or a torch.device."""
    kind, _, ordinal = str(device).strip().lower().partition(":")
    if kind not in _DEVICE_TYPES or not (ordinal.isdecimal() or (kind, ordinal) == ("cpu", "")):
        raise ValueError(f'device must be "cpu", "cuda:N", "hip:N" or "npu:N", not {device!r}')
    # torch calls AMD's GPUs "cuda" too.
    if kind == "cuda" and "torch" in sys.modules and sys.modules["torch"].version.hip:
        kind = "hip"
    return CPU if kind == "cpu" else (_DEVICE_TYPES[kind], int(ordinal))


def device_view(
    address: int,
    shape: int | Sequence[int],
    dtype: object,
    device: object,
    stream: Stream,
    *,
    owner: object = None,
) -> _native.DeviceView:
    """Contiguous memory on a GPU or an NPU, by its address, for calls on `stream`.

    It serves wherever an array does, and keeps `owner` alive. The memory must stay valid until the
    stream has done those calls.
    """
    _, name, size = layout(shape, dtype)
    place = dlpack_device(device)
    if place == CPU:
        raise ValueError("only a device's memory is taken by address: pass a CPU array itself")
    return _native.DeviceView(address, size, ELEMENTS[name], place, stream, owner)


class SymmetricArray:
    """An array that every member of a team has a copy of, from `Team.zeros`.

    View it with `numpy`, `torch` or any library's `from_dlpack`. A view, or a slice of one, serves
    wherever the array does and keeps its memory alive. Passing a view is the quicker way to call.
    """

    def __init__(
        self, memory: _native.Memory, shape: tuple[int, ...], dtype: str, device: tuple[int, int]
    ) -> None:
        self._device = device
        self._memory = memory
        self.shape = shape
        self.dtype = dtype

    def numpy(self) -> "numpy.typing.NDArray[Any]":
        """A NumPy array on the same memory."""
        import numpy

        return numpy.frombuffer(memoryview(self._memory), self.dtype).reshape(self.shape)

    def torch(self) -> "torch.Tensor":
        """A torch tensor on the same memory."""
        import torch.utils.dlpack

        return torch.utils.dlpack.from_dlpack(self)

    @property
    def address(self) -> int:
        """Where it starts in its device's memory."""
        if self._device == CPU:
            raise TypeError("only an array on a device is known by its address")
        return self._memory.address

    def on(self, stream: Stream) -> _native.DeviceView:
        """The same device memory, for calls on `stream`."""
        size, element = layout(self.shape, self.dtype)[2], ELEMENTS[self.dtype]
        return _native.DeviceView(self.address, size, element, self._device, stream, self)

    def peer(self, rank: int) -> "SymmetricArray":
        """The copy of `rank`, to read or write directly. The ordering is the caller's to ensure."""
        return SymmetricArray(self._memory.peer(rank), self.shape, self.dtype, self._device)

    def __dlpack__(
        self,
        *,
        stream: object = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        if copy or dl_device not in (None, self._device):
            raise BufferError(
                "a symmetric array can be exported only with no copy, on its own device"
            )
        versioned = max_version is not None and max_version >= (1, 0)
        return self._memory.export(ELEMENTS[self.dtype], self.shape, versioned)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._device

    def __repr__(self) -> str:
        return f"SymmetricArray(shape={self.shape}, dtype={self.dtype})"
