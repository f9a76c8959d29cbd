"""The collectives, in their blocking form and in their background form."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Generic, Literal, TypeAlias, TypeVar, cast

from symcoll import _native

Array: TypeAlias = object
"""Anything contiguous that offers DLPack or the buffer protocol."""

Op: TypeAlias = Literal["sum", "prod", "min", "max", "avg", "and", "or", "xor"] | float
"""An operator, or a number by which to multiply each input of a sum."""

Result = TypeVar("Result")
Method = TypeVar("Method", bound=Callable[..., Any])


def collective(method: Method) -> Method:
    """Keeps a call's place in its team's order even if Python rejects it for its signature."""

    @functools.wraps(method)
    def call(*arguments: Any, **keywords: Any) -> Any:
        try:
            return method(*arguments, **keywords)
        except TypeError as error:
            # An error from within the method has that frame in its traceback, and has had its turn.
            if arguments and error.__traceback__ and error.__traceback__.tb_next is None:
                arguments[0]._native.refuse()
            raise

    return cast(Method, call)


class Collectives(Generic[Result]):
    """Calls that every member of a team makes, in the same order.

    Without `out`, a call works in place on `data`, which is then the larger of its two arrays.
    Arrays are taken as flat, and `counts` has a number of elements for each rank.
    """

    _native: _native.Team
    _call: Callable[..., Result]

    @collective
    def barrier(self) -> Result:
        """Waits until every member has called this."""
        return self._call("barrier")

    @collective
    def allreduce(self, data: Array, out: Array = None, *, op: Op = "sum") -> Result:
        """Reduces every rank's `data`, element by element, onto every rank."""
        return self._call("allreduce", data, out, op)

    @collective
    def reduce(self, data: Array, out: Array = None, *, root: int, op: Op = "sum") -> Result:
        """Like `allreduce`, with the result on `root` alone."""
        return self._call("reduce", data, out, op, root)

    @collective
    def scan(self, data: Array, out: Array = None, *, op: Op = "sum") -> Result:
        """Gives each rank the reduction of the ranks up to and including itself."""
        return self._call("scan", data, out, op)

    @collective
    def broadcast(self, data: Array, out: Array = None, *, root: int) -> Result:
        """Copies the `data` of `root` to every rank."""
        return self._call("broadcast", data, out, None, root)

    @collective
    def allgather(
        self, data: Array, out: Array = None, *, counts: Sequence[int] | None = None
    ) -> Result:
        """Puts the `data` of rank j in block j of every rank's `out`."""
        if counts is None:
            return self._call("allgather", data, out)
        return self._call("allgatherv", data, out, None, None, [counts])

    @collective
    def gather(self, data: Array, out: Array = None, *, root: int) -> Result:
        """Like `allgather`, onto `root` alone. The others need no `out`."""
        return self._call("gather", data, out, None, root)

    @collective
    def scatter(self, data: Array, out: Array = None, *, root: int) -> Result:
        """Puts block j of the root's `data` in the `out` of rank j. Others' `data` may be None."""
        return self._call("scatter", data, out, None, root)

    @collective
    def reduce_scatter(
        self, data: Array, out: Array = None, *, op: Op = "sum", counts: Sequence[int] | None = None
    ) -> Result:
        """Reduces block j of every rank's `data` into the `out` of rank j."""
        if counts is None:
            return self._call("reduce_scatter", data, out, op)
        return self._call("reduce_scatterv", data, out, op, None, [counts])

    @collective
    def alltoall(self, data: Array, out: Array = None) -> Result:
        """Sends block j of `data` to rank j, and puts what rank j sends in block j of `out`."""
        return self._call("alltoall", data, out)

    @collective
    def alltoallv(
        self, data: Array, out: Array = None, *, send: Sequence[int], receive: Sequence[int]
    ) -> Result:
        """Like `alltoall`, with `send[j]` elements going to rank j and `receive[j]` coming back."""
        return self._call("alltoallv", data, out, None, None, [send, receive])
