"""Symmetric arrays."""

import math
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from symcoll import _native

if TYPE_CHECKING:
    import numpy.typing
    import torch

# Each type's DLPack code and bits.
_ELEMENTS = {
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
_CPU = (1, 0)


def layout(shape: int | Sequence[int], dtype: object) -> tuple[tuple[int, ...], str, int]:
    """Checks a shape and a type of NumPy's, torch's or by name, and adds the size in bytes."""
    name = getattr(dtype, "__name__", str(dtype)).strip().lower().removeprefix("torch.")
    name = _BUILT_IN.get(name, name)
    if name not in _ELEMENTS:
        raise TypeError(f"dtype must be one of {', '.join(_ELEMENTS)}, not {dtype!r}")
    lengths = tuple(map(operator.index, shape if isinstance(shape, Sequence) else [shape]))
    size = math.prod(lengths) * _ELEMENTS[name][1] // 8
    if not 0 <= size < 2**63 or any(length < 0 for length in lengths):
        raise ValueError(f"no array has the shape {lengths}")
    return lengths, name, size


class SymmetricArray:
    """An array that every member of a team has a copy of, from `Team.zeros`.

    View it with `numpy`, `torch` or any library's `from_dlpack`. A view, or a slice of one, serves
    wherever the array does and keeps its memory alive. Passing a view is the quicker way to call.
    """

    def __init__(self, memory: _native.Memory, shape: tuple[int, ...], dtype: str) -> None:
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

    def peer(self, rank: int) -> "SymmetricArray":
        """The copy of `rank`, to read or write directly. The ordering is the caller's to ensure."""
        return SymmetricArray(self._memory.peer(rank), self.shape, self.dtype)

    def __dlpack__(
        self,
        *,
        stream: object = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        if copy or dl_device not in (None, _CPU):
            raise BufferError("a symmetric array is lent only as it is, on the CPU")
        versioned = max_version is not None and max_version >= (1, 0)
        return self._memory.lend(_ELEMENTS[self.dtype], self.shape, versioned)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _CPU

    def __repr__(self) -> str:
        return f"SymmetricArray(shape={self.shape}, dtype={self.dtype})"
