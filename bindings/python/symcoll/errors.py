"""The ways in which a team fails. Bad arguments raise ValueError or TypeError instead."""

from collections.abc import Sequence


class TeamError(RuntimeError):
    """The team has failed, or could not be formed. `ranks` are those that the message names."""

    def __init__(self, message: str, ranks: Sequence[int] = ()) -> None:
        super().__init__(message)
        self.ranks = list(ranks)


class RankDiedError(TeamError):
    """A rank was killed, is unreachable, or exited without closing. See `Team.shrink`."""


class RankLeftError(TeamError):
    """A rank that the call needs has closed or dropped the team."""


class TeamTimeoutError(TeamError):
    """A wait outlasted the timeout."""


class MismatchError(TeamError):
    """Two ranks made different calls."""


class AbortedError(TeamError):
    """A rank aborted the team, was interrupted, or ended with an exception."""
