"""Process groups: making their teams, and the two classes through which torch can call them."""

import datetime
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Backend, Store

import symcoll
from symcoll.torch.bootstrap import join, subteam
from symcoll.torch.calls import Calls
from symcoll.torch.work import Work

NAME = "symcoll"
_CPU = torch.device("cpu")


class ProcessGroup(Calls, dist.ProcessGroup):  # type: ignore[misc]
    """A whole process group, for torch before 2.14, where a backend cannot be written in Python."""

    supports_splitting = False
    supports_coalescing = False

    def __init__(self, team: symcoll.Team, store: Store) -> None:
        dist.ProcessGroup.__init__(self, team.rank, team.size)
        self._attach(team)
        self._store, self._name, self._description = store, "", ""

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def get_group_store(self) -> Store:
        return self._store

    @property
    def _device_types(self) -> list[torch.device]:
        return [_CPU, *[torch.device("cuda")] * torch.cuda.is_available()]

    def _get_backend(self, device: torch.device) -> Any:
        if torch.device(device.type) not in self._device_types:
            raise RuntimeError(f"No backend type associated with device type {device.type}")
        return self

    def _start_coalescing(self, device: torch.device) -> None:
        pass

    def _end_coalescing(self, device: torch.device) -> Work:
        return self.barrier()


class DeviceBackend(Calls, Backend):
    """One backend of a process group, which can have others for other devices."""

    def __init__(self, team: symcoll.Team, timeout: datetime.timedelta) -> None:
        Backend.__init__(self, team.rank, team.size)
        self._attach(team)
        self._options = Backend.Options(NAME, timeout)
        _alive.add(self)

    def getBackendName(self) -> str:
        return NAME

    @property
    def options(self) -> Backend.Options:
        return self._options

    @property
    def supports_splitting(self) -> bool:
        return True

    def eager_connect_single_device(self, device: torch.device | None) -> None:
        pass

    def perform_nocolor_split(self, device: torch.device) -> None:
        pass

    def split(
        self, store: Store, ranks: list[int], options: Backend.Options
    ) -> "DeviceBackend | None":
        if self.team.rank not in ranks:
            return None
        return DeviceBackend(subteam(self.team, ranks, options._timeout), options._timeout)

    def start_coalescing(self) -> None:
        pass

    def end_coalescing(self) -> Work:
        return self.barrier()

    def shutdown(self) -> None:
        super().shutdown()
        _alive.discard(self)


# torch keeps a backend's C++ object alive, but not the Python object that implements its methods.
_alive: set[DeviceBackend] = set()


def team_of(group: dist.ProcessGroup) -> symcoll.Team:
    backend = group._get_backend(min(group._device_types, key=lambda device: device != _CPU))
    backend = getattr(backend, "wrapped_pg", backend)
    if not isinstance(backend, Calls):
        raise ValueError(f"the group's backend is {backend.name()}, not {NAME}")
    return backend.team


def create(options: Any, _: object) -> ProcessGroup | DeviceBackend:
    """torch calls this on each member of a new group, and not on the other ranks."""
    try:
        world = team_of(dist.distributed_c10d._get_default_group())
    except (ValueError, RuntimeError):
        team = join(options.store, options.group_rank, options.group_size, options.timeout)
    else:
        # A subteam shares the world's job, so the groups recognise each other's symmetric memory.
        team = subteam(world, options.global_ranks_in_group, options.timeout)
    if torch.__version__ >= "2.14.0a0":
        return DeviceBackend(team, options.timeout)
    return ProcessGroup(team, options.store)
