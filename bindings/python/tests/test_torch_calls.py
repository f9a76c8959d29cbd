"""Each torch.distributed call, against the result worked out on one rank."""

import datetime
import functools
import gc
import itertools
import os
import time

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from torch.distributed import ReduceOp

import symcoll.torch
from symcoll import ops

# From 2.14 calls pass through torch's dispatcher, which keeps compressed layouts and lazy
# conjugates from a backend, but lets it split groups and have a CPU `device_id`.
HAS_DISPATCHER = torch.__version__ >= (2, 14)


def start(folder, backend="symcoll", **keywords):
    rank, size = int(os.environ["SYMCOLL_RANK"]), int(os.environ["SYMCOLL_SIZE"])
    store = dist.FileStore(f"{folder}/store", size)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, **keywords)
    return rank


def data(rank, dtype=torch.float32, rows=6):
    values = (torch.arange(rows * 4).reshape(rows, 4) * (rank + 1) + rank) % 5
    return (values * (1 + 2j) if dtype.is_complex else values).to(dtype)


def same(found, expected):
    wide = torch.complex128 if expected.is_complex() else torch.float64
    assert found.dtype == expected.dtype
    torch.testing.assert_close(found.to_dense().to(wide), expected.to(wide), rtol=0, atol=0)


LAYOUTS = [
    torch.clone,
    lambda tensor: tensor.T.contiguous().T,
    lambda tensor: tensor.repeat_interleave(2, 1)[:, ::2],
    lambda tensor: tensor.clone().requires_grad_(tensor.is_floating_point()),
]
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
FLOATS = [
    torch.float8_e4m3fn,
    torch.float8_e5m2fnuz,
    torch.half,
    torch.bfloat16,
    torch.float,
    torch.double,
]


def finish(call, *arguments, turn, **keywords):
    """Blocks, waits or takes the future, in turn."""
    work = call(*arguments, **keywords, async_op=turn % 3 > 0)
    if turn % 3 == 1:
        assert work.wait() and work.is_completed()
    elif turn % 3 == 2:
        work.get_future().wait()


@on_ranks(3)
def test_reductions_of_every_type_layout_and_operator(tmp_path):
    rank = start(tmp_path)
    fold = lambda op: lambda values: functools.reduce(op, values)  # noqa: E731
    arithmetic = {ReduceOp.SUM: sum, ReduceOp.PRODUCT: fold(torch.mul)}
    order = {ReduceOp.MIN: fold(torch.minimum), ReduceOp.MAX: fold(torch.maximum)}
    bits = {
        ReduceOp.BAND: fold(torch.bitwise_and),
        ReduceOp.BOR: fold(torch.bitwise_or),
        ReduceOp.BXOR: fold(torch.bitwise_xor),
    }
    mean = {ReduceOp.AVG: lambda values: sum(values) / 3}
    cases = [(dtype, arithmetic | order | bits | mean) for dtype in [*INTEGERS, torch.bool]]
    cases += [(dtype, arithmetic | order | mean) for dtype in FLOATS]
    cases += [(torch.complex64, {ReduceOp.SUM: sum})]
    turns = itertools.count(rank)
    for dtype, operators in cases:
        wide = (
            dtype if dtype.is_complex else torch.double if dtype.is_floating_point else torch.long
        )
        for op, reference in operators.items():
            expected = reference([data(peer, dtype).to(wide) for peer in range(3)])
            expected = (
                expected if dtype.is_floating_point or dtype.is_complex else expected.long()
            ).to(dtype)
            turn = next(turns)
            layout = LAYOUTS[turn % len(LAYOUTS)] if not dtype.is_complex else torch.clone
            finish(dist.all_reduce, tensor := layout(data(rank, dtype)), op, turn=turn)
            same(tensor, expected)
            finish(dist.reduce, tensor := layout(data(rank, dtype)), 1, op, turn=turn)
            same(tensor, expected if rank == 1 else data(rank, dtype))
            part, tensor = layout(data(9, dtype, 2)), layout(data(rank, dtype))
            finish(dist.reduce_scatter_tensor, part, tensor, op, turn=turn)
            same(part, expected.chunk(3)[rank])
            part = layout(data(9, dtype, rank + 1))
            finish(dist.reduce_scatter, part, list(tensor.split([1, 2, 3])), op, turn=turn)
            same(part, expected.split([1, 2, 3])[rank])

    dist.all_reduce(tensor := torch.full([2], 100, dtype=torch.int8), ReduceOp.AVG)
    same(tensor, torch.full([2], 100, dtype=torch.int8))
    dist.all_reduce(tensor := data(0, torch.bfloat16), dist._make_nccl_premul_sum(rank / 2))
    same(tensor, data(0, torch.bfloat16) * 1.5)
    dist.reduce_scatter_tensor(
        part := torch.zeros(1, dtype=torch.cfloat), torch.full([3], 1j), ReduceOp.PRODUCT
    )
    same(part, torch.tensor([-1j]))
    for op, expected in [
        (ReduceOp.SUM, sum(map(data, range(3)))),
        (ReduceOp.MAX, order[ReduceOp.MAX](map(data, range(3)))),
    ]:
        compressed = [data(rank).to_sparse_csr()] * (not HAS_DISPATCHER)
        for sparse in (data(rank).to_sparse(), data(rank).to_sparse(1), *compressed):
            dist.all_reduce(sparse, op)
            same(sparse, expected)
    with torch.inference_mode():
        work = dist.all_reduce(tensor := data(0).T, async_op=True)
    work.get_future().wait()
    same(tensor, 3 * data(0).T)


@on_ranks(3)
def test_moves_of_every_type_and_layout(tmp_path):
    rank = start(tmp_path)
    for turn, dtype in enumerate([*INTEGERS, *FLOATS, torch.bool, torch.complex128], rank):
        layout = LAYOUTS[turn % len(LAYOUTS)]
        everyone = [data(peer, dtype) for peer in range(3)]
        own, blank = layout(everyone[rank]), lambda rows: layout(data(9, dtype, rows))  # noqa: B023

        finish(dist.broadcast, tensor := layout(everyone[rank]), 2, turn=turn)
        same(tensor, everyone[2])
        finish(dist.all_gather_into_tensor, whole := blank(18), own, turn=turn)
        same(whole, torch.cat(everyone))
        finish(dist.all_gather, parts := [blank(peer) for peer in range(3)], own[:rank], turn=turn)
        same(torch.cat(parts), torch.cat([everyone[peer][:peer] for peer in range(3)]))
        parts = [blank(6) for _ in range(3)] if rank == 1 else None
        finish(dist.gather, own, parts, 1, turn=turn)
        same(torch.cat(parts or everyone), torch.cat(everyone))
        finish(dist.scatter, tensor := blank(6), parts, 1, turn=turn)
        same(tensor, everyone[rank])
        finish(dist.all_to_all_single, tensor := blank(6), own, turn=turn)
        same(tensor, torch.cat([each.chunk(3)[rank] for each in everyone]))
        dealt = torch.cat([each.split([1, 2, 3])[rank] for each in everyone])
        finish(
            dist.all_to_all_single,
            tensor := blank(3 * rank + 3),
            own,
            [rank + 1] * 3,
            [1, 2, 3],
            turn=turn,
        )
        same(tensor, dealt)
        finish(
            dist.all_to_all,
            parts := [blank(rank + 1) for _ in range(3)],
            list(own.split([1, 2, 3])),
            turn=turn,
        )
        same(torch.cat(parts), dealt)

        moves = [
            dist.P2POp(dist.isend, own, (rank + 1) % 3),
            dist.P2POp(dist.irecv, tensor := blank(6), (rank - 1) % 3),
        ]
        assert all(work.wait() for work in dist.batch_isend_irecv(moves))
        same(tensor, everyone[rank - 1])

    if rank < 2 and not HAS_DISPATCHER:
        lazy = data(rank, torch.cfloat).conj()
        [dist.group.WORLD.send, dist.group.WORLD.recv][rank]([lazy], 1 - rank, 0).wait()
        same(lazy, data(0, torch.cfloat).conj())
    if rank == 0:
        assert sorted(dist.recv(torch.zeros(1), tag=-5) for _ in range(2)) == [1, 2]
    else:
        dist.send(torch.ones(1), 0, tag=-5)
    dist.all_gather_object(objects := [None] * 3, {"rank": "x" * rank})
    assert objects == [{"rank": "x" * peer} for peer in range(3)]
    dist.broadcast_object_list(objects := [rank, str(rank)], 1)
    assert objects == [1, "1"]

    tensors = [data(rank), data(rank, torch.int64)]
    with dist._coalescing_manager(device=torch.device("cpu"), async_ops=True) as manager:
        for tensor in (tensors[0], tensors[0].clone()):
            dist.all_reduce(tensor)
    manager.wait()
    same(tensors[0], sum(map(data, range(3))))

    # Nobody waits for this call, but the barrier follows it.
    dist.all_gather(parts := [torch.zeros(1) for _ in range(3)], torch.ones(1), async_op=True)
    dist.barrier()
    assert torch.cat(parts).tolist() == [1, 1, 1]


@on_ranks(3)
def test_the_life_cycle(tmp_path):
    descriptors = []
    for attempt, backend in enumerate(["symcoll", "cpu:symcoll", "SYMCOLL", "gloo"]):
        rank = start(
            tmp_path,
            backend,
            device_id=torch.device("cpu", 0) if attempt == 1 and HAS_DISPATCHER else None,
        )
        pair = dist.new_group([0, 2], backend="symcoll")
        for group, total in [(None, 3), (pair, 2 if rank != 1 else 1), (dist.new_group(), 3)]:
            tensor = torch.ones(1)
            if group is not dist.GroupMember.NON_GROUP_MEMBER:
                dist.all_reduce(tensor, group=group)
            assert tensor.item() == total
        if backend == "symcoll" and HAS_DISPATCHER:
            half = dist.split_group(split_ranks=[[0, 1], [2]])
            dist.all_reduce(tensor := torch.ones(1), group=half)
            assert tensor.item() == (2 if rank < 2 else 1)
            dist.monitored_barrier(half)
            del half
        dist.destroy_process_group(pair)
        dist.barrier()
        dist.destroy_process_group()
        del pair, group
        gc.collect()
        time.sleep(0.2)
        descriptors.append(
            sum(
                "symcoll" in os.path.realpath(f"/proc/self/fd/{fd}")
                for fd in os.listdir("/proc/self/fd")
            )
        )
    assert descriptors == [0] * 4


@on_ranks(2, lost=[1])
def test_failures_reach_torch(tmp_path):
    rank = start(tmp_path)
    quarrel, refusal = dist.new_group(), dist.new_group()
    late = dist.new_group(timeout=datetime.timedelta(seconds=0.2))
    with pytest.raises(RuntimeError, match=r"f32 sum.*f32 max"):
        dist.all_reduce(torch.ones(1), [ReduceOp.SUM, ReduceOp.MAX][rank], quarrel)
    with pytest.raises((RuntimeError, ValueError), match=["invalid arguments", "divide"][rank]):
        dist.all_to_all_single(torch.ones(2), torch.ones(2 + rank), group=refusal)
    if rank == 1:
        dist.recv(torch.ones(1), 0)
        os._exit(1)
    with pytest.raises(RuntimeError, match="waiting 200ms for rank 1"):
        dist.barrier(late)
    work = dist.all_reduce(torch.ones(1), async_op=True)
    with pytest.raises(RuntimeError, match="Timed out"):
        work.wait(datetime.timedelta(seconds=0.01))
    future = work.get_future()
    dist.send(torch.ones(1), 1)
    for wait in (future.wait, work.wait):
        with pytest.raises(RuntimeError, match=r"rank 1 \(pid \d+\) died"):
            wait()
    dist.destroy_process_group()


@on_ranks(2)
def test_symmetric_tensors_need_no_staging(tmp_path):
    os.environ["SYMCOLL_LOG"] = "debug"
    start(tmp_path)
    tensor, group = symcoll.torch.zeros((512, 512), torch.bfloat16), dist.new_group()
    log = f"{tmp_path}/log{dist.get_rank()}"
    errors = os.dup(2)
    os.dup2(os.open(log, os.O_CREAT | os.O_WRONLY), 2)
    dist.all_reduce(tensor.fill_(1)[256:], group=group)
    os.dup2(errors, 2)
    with open(log) as lines:
        assert lines.read().endswith("allreduce of 131072 x bf16 sum: direct\n")
    assert tensor.double().sum() == 3 * 131072


@on_ranks(2)
def test_compiled_operators_keep_their_order():
    world = symcoll.init()
    inbox, flags = world.zeros(4).torch(), world.zeros(2, torch.int32).torch()
    peer = 1 - world.rank

    @torch.compile(fullgraph=True)
    def exchange(inbox, flags, values, turn):
        ops.put_mem(inbox, 0, values * 2, 0, 4, peer)
        ops.signal_op(flags, 0, 1, 1, peer)
        ops.signal_wait_until(inbox, flags, 0, turn, 4)
        received = inbox + 1
        ops.put_mem_signal(inbox, 0, received, 0, 0, flags, 1, turn, 0, peer)
        ops.signal_wait_until(inbox, flags, 1, turn, 0)
        return received

    for turn in range(1, 200):
        received = exchange(
            inbox, flags, torch.full([4], 10.0 * turn + world.rank), torch.tensor([turn])
        )
        assert received.tolist() == [2 * (10 * turn + peer) + 1] * 4
