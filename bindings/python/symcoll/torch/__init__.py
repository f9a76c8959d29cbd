"""The torch.distributed backend "symcoll".

import symcoll.torch  # not needed from torch 2.14
torch.distributed.init_process_group("symcoll")
"""

from collections.abc import Sequence

import torch
import torch.distributed as dist

from symcoll import Team
from symcoll.torch import custom_ops as custom_ops
from symcoll.torch.group import NAME, create, team_of

__all__ = ["register", "team", "zeros"]


def register() -> None:
    """Makes the backend known to torch. Importing this module does so."""
    if NAME.upper() not in dist.Backend._plugins:
        dist.Backend.register_backend(NAME, create, extended_api=True, devices=["cpu", "cuda"])


def team(group: dist.ProcessGroup | None = None) -> Team:
    """The team under `group`, or under the default group, for symcoll's own calls."""
    return team_of(group or dist.distributed_c10d._get_default_group())


def zeros(
    shape: int | Sequence[int],
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    group: dist.ProcessGroup | None = None,
) -> torch.Tensor:
    """A tensor in symmetric memory, which collectives use with no staging. All ranks call this."""
    owner = team(group)
    try:
        place = torch.empty(0, device=device).device
    except Exception:
        owner._native.refuse()
        raise
    return owner.zeros(shape, dtype, place).torch()


register()
