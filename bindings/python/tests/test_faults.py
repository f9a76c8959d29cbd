"""Faults that are particular to Python: its arguments, its types, its threads and its exits."""

import inspect
import os
import pydoc
import signal
import sys
import threading
import time

import numpy as np
import pytest
import torch
from ranks import on_ranks

import symcoll

BAD_CALLS = [
    lambda team: team.split(-1),
    lambda team: team.split(0, "key"),
    lambda team: team.split(),
    lambda team: team.subteam([-1]),
    lambda team: team.subteam(None),
    lambda team: team.zeros(1, shape=1),
    lambda team: team.zeros(1, "int3"),
    lambda team: team.broadcast(np.ones(1)),
    lambda team: team.barrier(None),
    lambda team: team.allreduce(),
    lambda team: team.allreduce(np.ones(1), None, "sum"),
    lambda team: team.allreduce(np.ones(1), data=np.ones(1)),
    lambda team: team.allreduce(np.ones(1), np.ones(1), out=np.ones(1)),
    lambda team: team.allreduce(np.ones(1), root=0),
    lambda team: team.broadcast(np.ones(1), root=-1),
    lambda team: team.start.allreduce(np.ones(1), operator="sum"),
]


@on_ranks(2)
def test_a_refused_call_takes_exactly_one_turn():
    world = symcoll.init()
    for bad in BAD_CALLS:
        team = world.split(0)
        with pytest.raises((TypeError, ValueError)):
            (bad if world.rank else BAD_CALLS[0])(team)
        team.barrier()
        if world.rank:
            with pytest.raises((TypeError, ValueError)):
                bad(team)
        with pytest.raises(symcoll.MismatchError, match="invalid arguments"):
            team.barrier()


@on_ranks(1)
def test_collectives_behave_like_python_methods():
    world, out = symcoll.init(), np.zeros(1)
    world.reduce(out=out, root=0, data=np.ones(1))
    assert out[0] == 1
    with pytest.raises(TypeError, match=r"reduce\(\) needs the argument root"):
        world.reduce(out)
    assert list(inspect.signature(world.reduce).parameters) == ["data", "out", "root", "op"]
    for documented in (symcoll.Team, world.reduce, world.start.reduce):
        assert "root: int" in (text := pydoc.render_doc(documented)) and "Like `allreduce`" in text


@on_ranks(2)
def test_logical_types_must_agree():
    world = symcoll.init()
    fnuz = [torch.zeros(4, dtype=t) for t in (torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)]
    pairs = [
        (np.ones(4, "?"), np.ones(4, "u1")),
        (np.ones(2, "c8"), np.ones(4, "f4")),
        (np.zeros(4, "S1"), np.zeros(4, "u1")),
        (np.zeros(1, "i4,f4"), np.zeros(1, "f4,i4")),
        fnuz,
    ]
    for pair in pairs:
        team, own = world.split(0), pair[world.rank]
        with pytest.raises(symcoll.MismatchError):
            team.broadcast(own, root=1)
            team.barrier()
        team = world.split(0)
        with pytest.raises(symcoll.MismatchError):
            team.send(own, 1) if world.rank == 0 else team.recv(own, 0)
            team.barrier()
    with pytest.raises(symcoll.MismatchError, match=r"4 x i32, but .* 4 x f32"):
        world.zeros(4, ["int32", "float32"][world.rank])


@on_ranks(2)
def test_concurrent_collectives_fail_the_team():
    world = symcoll.init()
    for first in (symcoll.Team.barrier, lambda team: team.start.barrier().wait()):
        for second in (symcoll.Team.barrier, symcoll.Team.close, lambda team: team.start.barrier()):
            team, errors = world.split(0), []
            if world.rank == 0:

                def wait(first=first, team=team, errors=errors):
                    with pytest.raises(symcoll.AbortedError) as caught:
                        first(team)
                    errors.append(caught.value)

                (thread := threading.Thread(target=wait)).start()
                time.sleep(0.3)
                with pytest.raises(symcoll.AbortedError, match="two threads"):
                    second(team)
                thread.join()
                assert "two threads" in str(errors[0])
            world.barrier()


@on_ranks(1)
def test_control_c_reaches_a_wait_behind_another_thread():
    world = symcoll.init()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    request = world.start.recv(np.zeros(1))

    def wait():
        with pytest.raises(symcoll.TeamError):
            request.wait()

    threading.Thread(target=wait).start()
    time.sleep(0.2)
    threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        request.wait()


@on_ranks(3, lost=[0])
def test_a_failing_exit_is_a_death():
    global world
    world = symcoll.init()
    flag = world.zeros(1, "int64")
    if world.rank == 0:
        sys.exit("bad config")
    with pytest.raises(symcoll.RankDiedError) as caught:
        world.wait_until(flag, 0, "==", 1)
    assert caught.value.ranks == [0]


@on_ranks(1)
def test_a_timeout_names_its_source():
    world = symcoll.init(timeout=0.1)
    with pytest.raises(symcoll.TeamTimeoutError, match=r"set by the timeout of symcoll\.init"):
        world.wait_until(world.zeros(1, "int64"), 0, "==", 1)


@on_ranks(2)
def test_a_tensor_keeps_its_memory_under_a_request():
    world = symcoll.init()
    tensor = torch.ones(1 << 22)
    if world.rank == 1:
        world.recv(np.zeros(1), 0)
    first, second = (world.start.allreduce(half) for half in tensor.chunk(2))
    if world.rank == 0:
        with pytest.raises(RuntimeError, match="not resizable"):
            tensor.untyped_storage().resize_(0)
        world.send(np.zeros(1), 1)
    first.wait()
    assert not tensor.untyped_storage().resizable()
    second.wait()
    assert (tensor == 2).all()
    if hasattr(torch.UntypedStorage, "_swap_data_ptr_"):
        request = world.start.allreduce(tensor)
        with pytest.raises(RuntimeError, match="not resizable"):
            tensor.resize_(1 << 23)
        request.wait()
        assert (tensor[: 1 << 22] == 4).all() and tensor.untyped_storage().nbytes() == 1 << 25
        tensor.untyped_storage().resize_(0)
