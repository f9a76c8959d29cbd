"""Forms the team of a new process group, through torch's store or from a parent team."""

import datetime
import ipaddress
import os
import socket
import zlib
from collections.abc import Sequence
from pathlib import Path

from torch._C._distributed_c10d import Store

import symcoll
from symcoll import _native

# Above torch's own tags, which are 32 bits wide.
_BOOTSTRAP_TAG = 1 << 32
GROUP_TIMEOUT = "the process group's timeout"


def subteam(
    parent: symcoll.Team, ranks: Sequence[int], timeout: datetime.timedelta
) -> symcoll.Team:
    tag = _BOOTSTRAP_TAG + zlib.crc32(repr(sorted(ranks)).encode())
    team = symcoll.Team(parent._native.subteam_among(ranks, tag))
    if not os.environ.get("SYMCOLL_TIMEOUT", "").strip():
        team._native.set_timeout(timeout.total_seconds(), GROUP_TIMEOUT)
    return team


def join(store: Store, rank: int, size: int, timeout: datetime.timedelta) -> symcoll.Team:
    # The store outlives a destroyed group and a torchrun restart, so each attempt has its own keys.
    attempt = f"symcoll/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    prefix = f"{attempt}/{store.add(f'{attempt}/joins/{rank}', 1)}"
    # Cloned machines can share a boot id, so the launcher's node rank is part of the host's name.
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    host = f"{boot}{os.readlink('/proc/self/ns/net')}{os.environ.get('GROUP_RANK', '')}"
    store.set(f"{prefix}/{rank}", f"{host} {symcoll.new_job_id()}")
    entries = [store.get(f"{prefix}/{peer}").decode().split() for peer in range(size)]
    rendezvous = None
    if any(entry[0] != host for entry in entries):
        if rank == 0:
            store.set(f"{prefix}/rendezvous", _own_address())
        rendezvous = store.get(f"{prefix}/rendezvous").decode()
    identity = (entries[0][1], rank, size, rendezvous)
    return symcoll.Team(_native.join(identity, (timeout.total_seconds(), GROUP_TIMEOUT)))


def _own_address() -> str:
    """SYMCOLL_RENDEZVOUS, or else this host's address on its route to torch's store."""
    if given := os.environ.get("SYMCOLL_RENDEZVOUS", "").strip():
        return given
    store = os.environ.get("MASTER_ADDR", socket.gethostname())
    family, kind, _, _, address = socket.getaddrinfo(store, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        # This only picks a route, and sends nothing.
        probe.connect(address)
        own: str = probe.getsockname()[0]
    return store if ipaddress.ip_address(own).is_loopback else own
