"""The package itself, on NumPy arrays and plain buffers."""

import array
import gc
import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
from ranks import on_ranks

import symcoll
from symcoll import ops


def test_importing_needs_neither_torch_nor_numpy():
    script = "import sys, symcoll, symcoll.ops; assert not {'torch', 'numpy'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_command_starts_its_own_ranks():
    command = [os.path.join(os.path.dirname(sys.executable), "symcoll"), "doctor"]
    assert "self-test passed" in subprocess.check_output(command, text=True, timeout=60)


@on_ranks(3)
def test_collectives():
    world = symcoll.init()
    rank = world.rank
    for dtype in ("int8", "uint16", "int64", "float16", "float32", "complex128"):
        for count in (0, 5, 40_000):
            inputs = [(np.arange(3 * count) % 11 + peer).astype(dtype) for peer in range(3)]
            blocks = [each.reshape(3, count) for each in inputs]
            total = sum(inputs[1:], inputs[0])
            uneven = [count, 0, 2 * count]
            mine = slice(sum(uneven[:rank]), sum(uneven[: rank + 1]))
            cases = [
                ("allreduce", inputs[rank], total, {}),
                ("scan", inputs[rank], sum(inputs[1 : rank + 1], inputs[0]), {}),
                ("reduce", inputs[rank], total if rank == 1 else total[:0], {"root": 1}),
                ("broadcast", inputs[rank], inputs[2], {"root": 2}),
                ("allgather", inputs[rank], np.concatenate(inputs), {}),
                ("allgather", total[mine], total, {"counts": uneven}),
                (
                    "gather",
                    inputs[rank],
                    np.concatenate(inputs)[: 9 * count * (rank == 0)],
                    {"root": 0},
                ),
                ("scatter", inputs[rank], blocks[1][rank], {"root": 1}),
                ("reduce_scatter", inputs[rank], total.reshape(3, count)[rank], {}),
                ("reduce_scatter", inputs[rank], total[mine], {"counts": uneven}),
                ("alltoall", inputs[rank], np.concatenate([each[rank] for each in blocks]), {}),
                (
                    "alltoallv",
                    inputs[rank],
                    np.concatenate([each[mine] for each in inputs]),
                    {"send": uneven, "receive": [uneven[rank]] * 3},
                ),
            ]
            for name, data, expected, keywords in cases:
                out = world.zeros(9 * count, dtype).numpy()[: expected.size]
                if rank == 1:
                    getattr(world.start, name)(data, out, **keywords).wait()
                else:
                    getattr(world, name)(data, out, **keywords)
                np.testing.assert_array_equal(out, expected, name)
    world.close()


@on_ranks(2)
def test_kinds_of_array():
    world = symcoll.init()
    numbers, flags = array.array("d", [world.rank + 1.0]), np.array([world.rank, 1, 0], bool)
    world.allreduce(numbers, op=0.5)
    world.allreduce(flags, op=" SUM")
    assert numbers[0] == 1.5 and flags.view("u1").tolist() == [1, 1, 0]

    world.allreduce(flags)
    assert flags.view("u1").tolist() == [1, 1, 0]

    text = b"hello" if world.rank == 0 else bytearray(5)
    world.broadcast(text, root=0)
    records = np.zeros(2, "U3,i8")
    world.allgather(np.array([("abc", world.rank)], records.dtype), records)
    assert text == b"hello" and records.tolist() == [("abc", 0), ("abc", 1)]

    # An input that is part of the output, in its own place or not.
    for part, expected in ((world.rank, [0, 11]), (1 - world.rank, [1, 10])):
        whole = np.arange(2) + 10 * world.rank
        world.allgather(whole[part : part + 1], whole)
        assert whole.tolist() == expected

    square = np.ones((2, 2))
    for bad, error, message in [
        (square.T, ValueError, "not contiguous"),
        (b"abc", ValueError, "read-only"),
        ([1.0], TypeError, "expected an array"),
        (np.ones(2, ">f4"), ValueError, "big-endian"),
        (np.array([None]), ValueError, "objects"),
        (records, TypeError, "not defined"),
        (np.frombuffer(bytearray(9), "f8", offset=1), ValueError, "not aligned"),
    ]:
        with pytest.raises(error, match=message):
            world.allreduce(bad)
    with pytest.raises(TypeError, match="one array holds f64, and the other f32"):
        world.allreduce(square, np.ones(4, "f4"))
    with pytest.raises(ValueError, match="op must be"):
        world.allreduce(square, op="mean")
    with pytest.raises(ValueError, match="no array has the shape"):
        world.zeros((2, -1))
    world.allreduce(square)
    assert square.sum() == 8


@on_ranks(2)
def test_overlapping_arrays():
    world = symcoll.init()
    rank = world.rank
    for count in (3, 40_000):
        inputs = [np.arange(2 * count + 1.0) + 0.5 * peer for peer in range(2)]
        whole, own = slice(2 * count), slice(rank * count, (rank + 1) * count)
        halves = {"send": [count] * 2, "receive": [count] * 2}
        for name, source, keywords, expected in [
            ("allreduce", whole, {}, sum(inputs)[whole]),
            ("broadcast", whole, {"root": 1}, inputs[1][whole]),
            ("alltoallv", whole, halves, np.concatenate([each[own] for each in inputs])),
            ("reduce_scatter", whole, {"counts": [count] * 2}, sum(inputs)[own]),
        ]:
            # In place on both ranks, on one, and on neither.
            for shift in (0, rank, 1):
                data = inputs[rank].copy()
                out = data[shift:][own if name == "reduce_scatter" else whole]
                getattr(world, name)(data[source], out, **keywords)
                np.testing.assert_array_equal(out, expected, name)
    with pytest.raises(ValueError, match="must hold"):
        world.allreduce(data[:2], data[:4])

    shared = world.zeros(6, "complex64").numpy()
    shared[:] = range(6)
    ops.put_mem(shared, 1, shared, 0, 4, rank)
    assert shared.tolist() == [0, 0, 1, 2, 3, 5]
    world.get(shared[:4], shared[2:], rank)
    assert shared.tolist() == [1, 2, 3, 5, 3, 5]


@on_ranks(2)
def test_views_keep_their_memory():
    world = symcoll.init()
    shared = world.zeros((2, 3), np.int32)
    own, theirs = np.from_dlpack(shared), shared.peer(1 - world.rank).numpy()
    theirs[world.rank] = world.rank + 1
    world.barrier()
    world.allreduce(shared)
    rank = world.rank
    world.close()
    del world, shared, theirs
    gc.collect()
    assert own.tolist() == [[1, 1, 1], [2, 2, 2]], rank


@on_ranks(3)
def test_one_sided_calls():
    world = symcoll.init()
    rank, everyone = world.rank, range(world.size)
    inbox, arrived = world.zeros((3, 2)).numpy(), world.zeros(4, "int32").numpy()[1:]
    assert world.test_any(arrived[:0], "==", 0) is None and world.test_all(arrived[:0], "==", 1)
    for peer in everyone:
        world.put_signal(inbox[rank], np.full(2, rank, "f4"), arrived, rank, rank + 1, peer)
    handled = np.zeros(3, bool)
    while senders := world.wait_until_some(arrived, ">", 0, handled):
        assert all((inbox[sender] == sender).all() for sender in senders)
        handled[senders] = True
    world.wait_until_all(arrived, "==", [1, 2, 3])
    assert world.wait_until(arrived, 2, "!=", 0) == 3 and world.wait_until_any(arrived, "<", 2) == 0
    assert world.test_some(arrived, ">=", np.array([2, 2, 2])) == [1, 2]

    counters, total = world.zeros(2, "uint64").numpy(), world.zeros(1, float)
    tickets = np.zeros(3, "i8")
    world.allgather(np.array([world.atomic(counters, 0, 1).fetch_add(1)]), tickets)
    world.atomic(counters, 1, 1).fetch_or(1 << rank)
    world.atomic(total, 0, 1).fetch_add(0.25)
    world.barrier()
    world.get(got := np.zeros(2, "u8"), counters, 1)
    assert sorted(tickets) == [0, 1, 2] and got.tolist() == [3, 7]
    assert world.atomic(total, 0, 1).compare_exchange(9.0, 1.0) == 0.75

    with pytest.raises(ValueError, match="not this rank's symmetric memory"):
        world.put(got, got, 0)
    with pytest.raises(ValueError, match="do not fit"):
        world.put(inbox[0], np.ones(3, "f4"), 0)
    with pytest.raises(ValueError, match="another team"):
        world.split(0).put(counters, got, 0)
    with pytest.raises(TypeError, match="needs integers"):
        world.atomic(total, 0, 0).fetch_xor(1)


@on_ranks(2)
def test_the_five_operators():
    world = symcoll.init()
    rank, peer = world.rank, 1 - world.rank
    source = np.arange(6, dtype="f4") + 10 * rank
    for dtype in ("int32", "int64"):
        inbox, flags = world.zeros(6).numpy(), world.zeros(2, dtype).numpy()
        ops.put_mem(inbox, np.array([1]), source, 2, np.int64(2), peer)
        ops.put_mem_signal(inbox, 4, source, 0, 1, flags, 1, 5, 0, peer)
        ops.signal_op(flags, 1, -2, 1, peer)
        for code, value in enumerate([3, 2, 4, 0, 3, 3]):
            ops.signal_wait_until(inbox, flags, 1, value, code)
        base = 10 * peer
        assert inbox.tolist() == [0, base + 2, base + 3, 0, base, 0]
        world.barrier()
        ops.get_mem(got := np.zeros(3, "f4"), 1, inbox, 1, 2, peer)
        assert got.tolist() == [0, source[2], source[3]]

    for call, message in [
        (lambda: ops.put_mem(inbox, 5, source, 0, 2, peer), "do not fit in the target"),
        (lambda: ops.put_mem(inbox, 0, source, 5, 2, peer), "do not fit in the source"),
        (lambda: ops.get_mem(got, -1, inbox, 0, 1), "target_offset is out of range"),
        (lambda: ops.put_mem(inbox, 0, source, 0, 1, 2), "no rank 2"),
        (lambda: ops.put_mem_signal(inbox, 0, source, 1, 1, flags, 2, 1), "do not fit"),
        (lambda: ops.signal_op(flags, 0, 1, 2), "signal_op must be"),
        (lambda: ops.signal_wait_until(inbox, flags, 0, 0, 6), "compare_op must be"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    world.barrier()
    assert inbox[0] == 0


@on_ranks(2)
def test_requests_keep_their_arrays_and_waits_free_the_gil():
    world = symcoll.init()
    flag = world.zeros(1, "int64")
    threading.Timer(0.05, world.signal, (flag, 0, 7, world.rank)).start()
    assert world.wait_until(flag, 0, ">", 0) == 7

    count = 1 << 20
    if world.rank == 0:
        world.start.allreduce(np.ones(count))
        world.start.send(np.full(count, 3, "c8"), 1, tag=4)
        late = world.start.recv(np.zeros(1), 1)
        with pytest.raises(TimeoutError):
            late.wait(0.01)
        _litter = [np.zeros(count) for _ in range(4)]
        world.signal(flag, 0, 8, 1)
        assert late.wait() == (1, 1) and late.done()
    else:
        world.wait_until(flag, 0, "==", 8)
        world.allreduce(total := np.ones(count))
        assert world.recv(message := np.zeros(count + 1, "c8"), tag=4) == (0, count)
        assert (total == 2).all() and (message[:-1] == 3).all()
        world.send(total[:1], 0)
    world.close()


@pytest.mark.parametrize("wait", ["barrier", "signal", "request"])
@on_ranks(2)
def test_control_c_ends_a_wait(wait):
    world = symcoll.init()
    flag = world.zeros(1, "int64")
    if world.rank == 1:
        with pytest.raises(symcoll.AbortedError, match="rank 0 was interrupted"):
            world.wait_until(flag, 0, ">", 0)
        return
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        {
            "barrier": world.barrier,
            "signal": lambda: world.wait_until(flag, 0, ">", 0),
            "request": lambda: world.start.barrier().wait(),
        }[wait]()


@on_ranks(3, lost=[1])
def test_failures_are_exceptions():
    world = symcoll.init()
    quarrel, refusal, late = (world.split(0) for _ in range(3))
    with pytest.raises(symcoll.MismatchError, match="made allreduce of 1 x f64 sum"):
        quarrel.allreduce(np.ones(1 + world.rank // 2))
    with pytest.raises(TypeError if world.rank == 0 else symcoll.MismatchError):
        refusal.allreduce("text" if world.rank == 0 else np.ones(1))
    if world.rank == 0:
        late.set_timeout(0.05)
        with pytest.raises(symcoll.TeamTimeoutError) as caught:
            late.barrier()
        assert caught.value.ranks == [1, 2]
    world.barrier()
    if world.rank == 1:
        time.sleep(0.1)
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(RuntimeError, match="died") as caught:
        world.barrier()
    assert isinstance(caught.value, symcoll.RankDiedError) and caught.value.ranks == [1]
    assert world.shrink().world_ranks == [0, 2]


@on_ranks(3, lost=[2])
def test_an_uncaught_exception_reaches_the_peers():
    world = symcoll.init()
    flag = world.zeros(1, "int64")
    if world.rank == 2:
        time.sleep(0.1)
        raise KeyError("lost")
    with pytest.raises(symcoll.AbortedError, match="uncaught KeyError"):
        world.wait_until(flag, 0, ">", 0)
