"""The collectives, in their blocking form and in their background form."""

# mypy: disable-error-code="empty-body"

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, Generic, Literal, TypeAlias, TypeVar, cast

from symcoll import _native
from symcoll.request import Request

Array: TypeAlias = object
"""Anything contiguous that offers DLPack or the buffer protocol."""

Op: TypeAlias = Literal["sum", "prod", "min", "max", "avg", "and", "or", "xor"] | float
"""An operator, or a number by which to multiply each input of a sum."""

Result = TypeVar("Result")
Method = TypeVar("Method", bound=Callable[..., Any])


BLOCKING: dict[str, Callable[..., None]] = {}
"""Each blocking collective as a function of a native team, with its declaration's docstring."""


def native(declaration: Method) -> Method:
    """Implements a declared method with the native collective of the same name.

    The native code matches the arguments to the signature. So a call that does not fit still takes
    its place in the team's order, and peers do not pair their call with this rank's next one.
    """
    parameters = inspect.signature(declaration).parameters.values()
    required = {each.name: each.default is each.empty for each in parameters}
    name = declaration.__name__
    run, start = (_native.method(name, required, blocks) for blocks in (True, False))
    BLOCKING[name] = functools.update_wrapper(functools.partial(run), declaration)

    @functools.wraps(declaration)
    def call(self: "Collectives[Any]", /, *positional: object, **keywords: object) -> Any:
        if self._blocks:
            return run(self._native, *positional, **keywords)
        return Request(start(self._native, *positional, **keywords))

    return cast(Method, call)


class Collectives(Generic[Result]):
    """Calls that every member of a team makes, in the same order.

    Without `out`, a call works in place on `data`, which is then the larger of its two arrays.
    Arrays are taken as flat, and `counts` has a number of elements for each rank.
    """

    _native: _native.Team
    _blocks = True

    @native
    def barrier(self) -> Result:
        """Waits until every member has called this."""

    @native
    def allreduce(self, data: Array, out: Array = None, *, op: Op = "sum") -> Result:
        """Reduces every rank's `data`, element by element, onto every rank."""

    @native
    def reduce(self, data: Array, out: Array = None, *, root: int, op: Op = "sum") -> Result:
        """Like `allreduce`, with the result on `root` alone."""

    @native
    def scan(self, data: Array, out: Array = None, *, op: Op = "sum") -> Result:
        """Gives each rank the reduction of the ranks up to and including itself."""

    @native
    def broadcast(self, data: Array, out: Array = None, *, root: int) -> Result:
        """Copies the `data` of `root` to every rank."""

    @native
    def allgather(
        self, data: Array, out: Array = None, *, counts: Sequence[int] | None = None
    ) -> Result:
        """Puts the `data` of rank j in block j of every rank's `out`."""

    @native
    def gather(self, data: Array, out: Array = None, *, root: int) -> Result:
        """Like `allgather`, onto `root` alone. The others need no `out`."""

    @native
    def scatter(self, data: Array, out: Array = None, *, root: int) -> Result:
        """Puts block j of the root's `data` in the `out` of rank j. Others' `data` may be None."""

    @native
    def reduce_scatter(
        self, data: Array, out: Array = None, *, op: Op = "sum", counts: Sequence[int] | None = None
    ) -> Result:
        """Reduces block j of every rank's `data` into the `out` of rank j."""

    @native
    def alltoall(self, data: Array, out: Array = None) -> Result:
        """Sends block j of `data` to rank j, and puts what rank j sends in block j of `out`."""

    @native
    def alltoallv(
        self, data: Array, out: Array = None, *, send: Sequence[int], receive: Sequence[int]
    ) -> Result:
        """Like `alltoall`, with `send[j]` elements going to rank j and `receive[j]` coming back."""
