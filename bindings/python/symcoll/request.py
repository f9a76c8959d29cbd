"""Non-blocking calls."""

from typing import NamedTuple

from symcoll import _native


class Receipt(NamedTuple):
    """Who sent a message, and how many elements it had."""

    peer: int
    elements: int


class Request:
    """A non-blocking call, like `MPI_Request`. Do not touch its arrays until it is done.

    It keeps them alive, even if it is dropped. A call on a GPU is done once it is on its stream.
    """

    def __init__(self, native: _native.Request | None) -> None:
        self._native = native

    def done(self) -> bool:
        """Whether `wait` would return, or raise, at once."""
        return self._native is None or self._native.done()

    def wait(self, timeout: float | None = None) -> Receipt | None:
        """Waits for the call. A receive gives its receipt.

        After `timeout` seconds this raises TimeoutError, and the call goes on.
        """
        receipt = None if self._native is None else self._native.wait(timeout, True)
        return None if receipt is None else Receipt(*receipt)
