"""Transfers, signals, waits and atomics."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from symcoll import _native
from symcoll.collectives import Array

Cmp: TypeAlias = Literal["==", "!=", ">", ">=", "<", "<="]

Operand: TypeAlias = float | Iterable[float]
"""One value for all elements, or one for each."""

Status: TypeAlias = Iterable[object] | None
"""OpenSHMEM's `status` mask: an entry for each element, where true leaves that element out."""


@dataclass(frozen=True)
class AtomicRef:
    """One 32- or 64-bit element on one rank. Its operations are sequentially consistent.

    All but `store` return the value that the element had before.
    """

    _team: _native.Team
    _array: Array
    _index: int
    _rank: int

    def _apply(self, call: str, *operands: float) -> Any:
        return _native.atomic(self._team, call, self._array, self._index, self._rank, operands)

    def load(self) -> Any:
        """Reads the element."""
        return self._apply("load")

    def store(self, value: float) -> None:
        """Replaces the element."""
        self.exchange(value)

    def exchange(self, value: float) -> Any:
        """Replaces the element, and returns its earlier value."""
        return self._apply("exchange", value)

    def compare_exchange(self, expected: float, new: float) -> Any:
        """Stores `new` if the element has the bits of `expected`."""
        return self._apply("compare_exchange", expected, new)

    def fetch_add(self, value: float) -> Any:
        """Adds. Integers wrap."""
        return self._apply("fetch_add", value)

    def fetch_sub(self, value: float) -> Any:
        """Subtracts. Integers wrap."""
        return self._apply("fetch_sub", value)

    def fetch_min(self, value: float) -> Any:
        """Keeps the lesser. NaN propagates."""
        return self._apply("fetch_min", value)

    def fetch_max(self, value: float) -> Any:
        """Keeps the greater. NaN propagates."""
        return self._apply("fetch_max", value)

    def fetch_and(self, value: int) -> Any:
        """Bitwise and."""
        return self._apply("fetch_and", value)

    def fetch_or(self, value: int) -> Any:
        """Bitwise or."""
        return self._apply("fetch_or", value)

    def fetch_xor(self, value: int) -> Any:
        """Bitwise exclusive or."""
        return self._apply("fetch_xor", value)


def _query(call: str, array: Array, cmp: Cmp, value: Operand, status: Status) -> list[int]:
    mask = None if status is None else [bool(entry) for entry in status]
    return _native.query(call, array, cmp, value, mask)


class OneSided:
    """Calls in which the other rank takes no part. Any thread may make them.

    To name a peer's array, pass this rank's own copy: a symmetric array, or a slice of its
    `.numpy()` or `.torch()`. The call uses the same offset on `rank`. On a device, ranks are those
    of the team that allocated the array. Puts, gets and signals then go on the array's stream and
    return at once, and the calls that return a value wait for that stream.
    """

    _native: _native.Team

    def put(self, target: Array, source: Array, rank: int) -> None:
        """Copies `source` to the start of the `target` of `rank`."""
        _native.transfer(self._native, True, (target, 0, source, 0, None), None, rank)

    def get(self, target: Array, source: Array, rank: int) -> None:
        """Fills `target` from the start of the `source` of `rank`."""
        _native.transfer(self._native, False, (target, 0, source, 0, None), None, rank)

    def signal(
        self, signals: Array, index: int, value: int, rank: int, *, add: bool = False
    ) -> None:
        """Sets, or adds to, a 32- or 64-bit signal on `rank`, after this thread's puts to it."""
        _native.signal(self._native, (signals, index, value, add), rank)

    def put_signal(
        self,
        target: Array,
        source: Array,
        signals: Array,
        index: int,
        value: int,
        rank: int,
        *,
        add: bool = False,
    ) -> None:
        """`put` and then `signal`. Whoever sees the signal sees the data."""
        data, flag = (target, 0, source, 0, None), (signals, index, value, add)
        _native.transfer(self._native, True, data, flag, rank)

    def atomic(self, array: Array, index: int, rank: int) -> AtomicRef:
        """An element of the `array` of `rank`, for atomic operations."""
        return AtomicRef(self._native, array, index, rank)

    def fence(self) -> None:
        """Makes this thread's earlier writes to each rank arrive there before its later ones."""
        self._native.fence()

    def quiet(self) -> None:
        """Waits until this thread's earlier writes are visible on every rank."""
        self._native.quiet()

    def wait_until(self, array: Array, index: int, cmp: Cmp, value: float) -> Any:
        """Waits until an element of this rank's `array` compares true, and returns it."""
        return _native.wait_until(array, index, cmp, value, True)

    def wait_until_all(self, array: Array, cmp: Cmp, value: Operand, status: Status = None) -> None:
        """Waits until each element has compared true."""
        _query("wait_until_all", array, cmp, value, status)

    def wait_until_any(
        self, array: Array, cmp: Cmp, value: Operand, status: Status = None
    ) -> int | None:
        """Waits for an element to compare true, and returns its index: None if all are left out."""
        return next(iter(_query("wait_until_any", array, cmp, value, status)), None)

    def wait_until_some(
        self, array: Array, cmp: Cmp, value: Operand, status: Status = None
    ) -> list[int]:
        """Like `wait_until_any`, but returns the indices of all that compare true."""
        return _query("wait_until_some", array, cmp, value, status)

    def test_all(self, array: Array, cmp: Cmp, value: Operand, status: Status = None) -> bool:
        """Whether every element compares true."""
        return bool(_query("test_all", array, cmp, value, status))

    def test_any(self, array: Array, cmp: Cmp, value: Operand, status: Status = None) -> int | None:
        """`wait_until_any` that does not wait."""
        return next(iter(_query("test_any", array, cmp, value, status)), None)

    def test_some(self, array: Array, cmp: Cmp, value: Operand, status: Status = None) -> list[int]:
        """`wait_until_some` that does not wait."""
        return _query("test_some", array, cmp, value, status)
