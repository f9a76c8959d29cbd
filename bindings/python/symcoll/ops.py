"""Five tensor operators on symmetric memory, with the signatures of MindSpore's hyper_parallel.

Remote arrays and signals are views of `Team.zeros`, and a `target_pe` is a rank of the team that
allocated them. Offsets and sizes count elements, and may be ints or one-element tensors.

On GPU tensors, and on `symcoll.device_view`s, they run in the order of the remote array's stream,
and offsets on the device are read there.

Under torch.compile these are the custom ops `torch.ops.symcoll.*`, and keep their order.
"""

import operator
import sys
from collections.abc import Sequence
from typing import Any

from symcoll import _native
from symcoll.collectives import Array

__all__ = ["get_mem", "put_mem", "put_mem_signal", "signal_op", "signal_wait_until"]

Number = Any
"""An int, or a tensor of one element."""

_SIGNAL_OPS = ("set", "add")
_COMPARISONS = ("==", ">", "<", "!=", ">=", "<=")


def _index(name: str, value: Number, choices: Sequence[str] = ()) -> int:
    """A rank, or the index of one of `choices`."""
    index = operator.index(value.item() if hasattr(value, "item") else value)
    if choices and not 0 <= index < len(choices):
        known = ", ".join(f"{number} ({choice})" for number, choice in enumerate(choices))
        raise ValueError(f"{name} must be one of {known}, not {index}")
    if not 0 <= index < 2**63:
        raise ValueError(f"{name} is out of range: {index}")
    return index


def _adds(signal_op: Number) -> bool:
    return _index("signal_op", signal_op, _SIGNAL_OPS) == 1


def _traced() -> Any:
    """The module of custom ops while torch.compile is tracing, and otherwise None."""
    if "torch" in sys.modules and sys.modules["torch"].compiler.is_compiling():
        from symcoll.torch import custom_ops

        return custom_ops
    return None


def put_mem(
    target: Array,
    target_offset: Number,
    src: Array,
    src_offset: Number,
    size: Number,
    target_pe: Number,
) -> None:
    """Copies `size` elements of `src` to the `target` of `target_pe`."""
    data = (target, target_offset, src, src_offset, size)
    if traced := _traced():
        traced.call("put_mem", *data, target_pe)
    else:
        _native.transfer(None, True, data, None, _index("target_pe", target_pe))


def get_mem(
    target: Array,
    target_offset: Number,
    src: Array,
    src_offset: Number,
    size: Number,
    target_pe: Number = 0,
    non_blocking: bool = False,
) -> None:
    """Copies `size` elements of the `src` of `target_pe` to `target`.

    Whatever `non_blocking` is, the copy is complete on return, or in a device's stream order.
    """
    data = (target, target_offset, src, src_offset, size)
    if traced := _traced():
        traced.call("get_mem", *data, target_pe, non_blocking)
    else:
        _native.transfer(None, False, data, None, _index("target_pe", target_pe))


def signal_op(
    signal: Array,
    signal_offset: Number,
    signal_value: Number,
    signal_op: Number = 0,
    target_pe: Number = 0,
) -> None:
    """Sets (`signal_op` 0) or adds to (1) an int32 or 64-bit signal of `target_pe`."""
    flag = (signal, signal_offset, signal_value)
    if traced := _traced():
        traced.call("signal_op", *flag, signal_op, target_pe)
    else:
        _native.signal(None, (*flag, _adds(signal_op)), _index("target_pe", target_pe))


def put_mem_signal(
    target: Array,
    target_offset: Number,
    src: Array,
    src_offset: Number,
    size: Number,
    signal: Array,
    signal_offset: Number,
    signal_value: Number,
    signal_op: Number = 0,
    target_pe: Number = 0,
) -> None:
    """`put_mem` and then `signal_op`. Whoever sees the signal sees the data."""
    data = (target, target_offset, src, src_offset, size)
    flag = (signal, signal_offset, signal_value)
    if traced := _traced():
        traced.call("put_mem_signal", *data, *flag, signal_op, target_pe)
    else:
        rank = _index("target_pe", target_pe)
        _native.transfer(None, True, data, (*flag, _adds(signal_op)), rank)


def signal_wait_until(
    depend_target: Array,
    signal: Array,
    signal_offset: Number,
    compare_value: Number,
    compare_op: Number = 0,
) -> None:
    """Waits until a signal of this rank compares true with `compare_value`.

    `compare_op` is 0 for ==, 1 for >, 2 for <, 3 for !=, 4 for >= and 5 for <=. In a graph, reads
    of `depend_target` stay after the wait.
    """
    if traced := _traced():
        traced.call(
            "signal_wait_until", depend_target, signal, signal_offset, compare_value, compare_op
        )
    else:
        comparison = _COMPARISONS[_index("compare_op", compare_op, _COMPARISONS)]
        _native.wait_until(signal, signal_offset, comparison, compare_value, False)
