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
from typing import Any, TypeVar

from symcoll import _native
from symcoll.array import on_device
from symcoll.collectives import Array

__all__ = ["get_mem", "put_mem", "put_mem_signal", "signal_op", "signal_wait_until"]

Number = Any
"""An int, or a tensor of one element."""

_Choice = TypeVar("_Choice")
_SIGNAL_OPS = ("set", "add")
_COMPARISONS = ("==", ">", "<", "!=", ">=", "<=")


def _integer(value: Number) -> int:
    return operator.index(value.item() if hasattr(value, "item") else value)


def _count(name: str, value: Number) -> int:
    count = _integer(value)
    if not 0 <= count < 2**63:
        raise ValueError(f"{name} is out of range: {count}")
    return count


def _decode(name: str, code: Number, choices: Sequence[_Choice]) -> _Choice:
    index = _integer(code)
    if not 0 <= index < len(choices):
        known = ", ".join(f"{number} ({choice})" for number, choice in enumerate(choices))
        raise ValueError(f"{name} must be one of {known}, not {index}")
    return choices[index]


def _late(value: Number) -> Number:
    """A number for a stream: one that is on the device stays there."""
    return value if on_device(value) else _integer(value)


def _device_data(
    target: Array, target_offset: Number, src: Array, src_offset: Number, size: Number
) -> object:
    return (target, _late(target_offset)), (src, _late(src_offset)), _late(size)


def _device_signal(signal: Array, offset: Number, value: Number, code: Number) -> object:
    return (signal, _late(offset)), _late(value), _decode("signal_op", code, _SIGNAL_OPS) == "add"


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
    if traced := _traced():
        traced.call("put_mem", target, target_offset, src, src_offset, size, target_pe)
        return
    if on_device(target):
        data = _device_data(target, target_offset, src, src_offset, size)
        _native.device_put(data, None, _count("target_pe", target_pe))
        return
    remote, local = (
        (target, _count("target_offset", target_offset)),
        (src, _count("src_offset", src_offset)),
    )
    _native.transfer(
        None, True, remote, local, _count("size", size), _count("target_pe", target_pe)
    )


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
    if traced := _traced():
        traced.call(
            "get_mem", target, target_offset, src, src_offset, size, target_pe, non_blocking
        )
        return
    if on_device(src):
        data = _device_data(target, target_offset, src, src_offset, size)
        _native.device_get(data, _count("target_pe", target_pe))
        return
    local, remote = (
        (target, _count("target_offset", target_offset)),
        (src, _count("src_offset", src_offset)),
    )
    _native.transfer(
        None, False, remote, local, _count("size", size), _count("target_pe", target_pe)
    )


def _signal(signal: Array, offset: Number, value: Number, code: Number, rank: int | None) -> None:
    adds = _decode("signal_op", code, _SIGNAL_OPS) == "add"
    _native.signal(None, signal, _count("signal_offset", offset), _integer(value), adds, rank)


def signal_op(
    signal: Array,
    signal_offset: Number,
    signal_value: Number,
    signal_op: Number = 0,
    target_pe: Number = 0,
) -> None:
    """Sets (`signal_op` 0) or adds to (1) an int32 or 64-bit signal of `target_pe`."""
    if traced := _traced():
        traced.call("signal_op", signal, signal_offset, signal_value, signal_op, target_pe)
        return
    if on_device(signal):
        flag = _device_signal(signal, signal_offset, signal_value, signal_op)
        _native.device_put(None, flag, _count("target_pe", target_pe))
        return
    _signal(signal, signal_offset, signal_value, signal_op, _count("target_pe", target_pe))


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
    data, flag = (
        (target, target_offset, src, src_offset, size),
        (signal, signal_offset, signal_value, signal_op),
    )
    if traced := _traced():
        traced.call("put_mem_signal", *data, *flag, target_pe)
        return
    if on_device(target):
        _native.device_put(
            _device_data(*data), _device_signal(*flag), _count("target_pe", target_pe)
        )
        return
    # A bad signal must be refused before anything is written.
    _signal(*flag, None)
    put_mem(*data, target_pe)
    _signal(*flag, _count("target_pe", target_pe))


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
        return
    comparison = _decode("compare_op", compare_op, _COMPARISONS)
    if on_device(signal):
        _native.device_wait_until((signal, _late(signal_offset)), comparison, _late(compare_value))
        return
    _native.wait_until(
        signal, _count("signal_offset", signal_offset), comparison, _integer(compare_value)
    )
