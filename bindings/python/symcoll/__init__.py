"""Collective communication on symmetric memory.

    world = symcoll.init()
    world.allreduce(array)  # any array with DLPack or the buffer protocol, in place

For torch.distributed, use the backend "symcoll": see `symcoll.torch`.
"""

from symcoll._native import VERSION, new_job_id
from symcoll.array import SymmetricArray, device_view
from symcoll.errors import (
    AbortedError,
    MismatchError,
    RankDiedError,
    RankLeftError,
    TeamError,
    TeamTimeoutError,
)
from symcoll.one_sided import AtomicRef
from symcoll.request import Receipt, Request
from symcoll.team import Team, init

__version__ = VERSION

__all__ = [
    "AbortedError",
    "AtomicRef",
    "MismatchError",
    "RankDiedError",
    "RankLeftError",
    "Receipt",
    "Request",
    "SymmetricArray",
    "Team",
    "TeamError",
    "TeamTimeoutError",
    "device_view",
    "init",
    "new_job_id",
]
