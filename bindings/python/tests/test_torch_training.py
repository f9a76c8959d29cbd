"""What is built on a process group, each against one process doing all the work."""

import copy

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.checkpoint as checkpoint
from ranks import on_ranks
from test_torch_calls import data, same, start
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module


def model(sparse=False):
    torch.manual_seed(0)
    layers = [nn.Embedding(50, 8, sparse=sparse), nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 3)]
    return nn.Sequential(*layers).double()


def train(network, shard=0, shards=1):
    optimizer = torch.optim.SGD(network.parameters(), lr=0.1, foreach=False)
    for step in range(4):
        tokens = (torch.arange(12) * (step + 3) % 50).chunk(shards)[shard]
        optimizer.zero_grad()
        network(tokens).square().mean().backward()
        optimizer.step()
    return [
        each.full_tensor() if isinstance(each, DTensor) else each for each in network.parameters()
    ]


@on_ranks(3)
def test_ddp(tmp_path):
    rank = start(tmp_path)
    for sparse, keywords in [
        (False, {"bucket_cap_mb": 0.001}),
        (False, {"find_unused_parameters": True}),
        (True, {}),
    ]:
        network = model(sparse)
        nn.init.constant_(network[1].bias, rank)
        reference = copy.deepcopy(network)
        nn.init.zeros_(reference[1].bias)
        trained = train(nn.parallel.DistributedDataParallel(network, **keywords), rank, 3)
        torch.testing.assert_close(trained, train(reference))


@on_ranks(4)
def test_fsdp_tensor_parallelism_and_checkpoints(tmp_path):
    start(tmp_path)
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    network = parallelize_module(
        model(), mesh["tensor"], {"1": ColwiseParallel(), "3": RowwiseParallel()}
    )
    for module in (network[1], network):
        fully_shard(module, mesh=mesh["data"])
    expected = train(model())
    torch.testing.assert_close(train(network, mesh["data"].get_local_rank(), 2), expected)

    checkpoint.save(network.state_dict(), checkpoint_id=f"{tmp_path}/saved")
    restored = model()
    checkpoint.load(restored.state_dict(), checkpoint_id=f"{tmp_path}/saved")
    torch.testing.assert_close(list(restored.parameters()), expected)
    dist.destroy_process_group()


@on_ranks(2)
def test_functional_collectives(tmp_path):
    rank = start(tmp_path)
    group, own, everyone = dist.group.WORLD, data(rank), [data(0), data(1)]

    def calls(own):
        return [
            functional.all_reduce(own, "avg", group),
            functional.all_gather_tensor(own, 1, group),
            functional.reduce_scatter_tensor(own, "sum", 0, group),
            functional.all_to_all_single(own, None, None, group),
            functional.broadcast(own, 1, group),
            *functional.all_reduce_coalesced([own, own + 1], "max", group),
        ]

    most = torch.maximum(*everyone)
    expected = [
        sum(everyone) / 2,
        torch.cat(everyone, 1),
        sum(everyone).chunk(2)[rank],
        torch.cat([each.chunk(2)[rank] for each in everyone]),
        everyone[1],
        most,
        most + 1,
    ]
    for function in (calls, torch.compile(calls, backend="aot_eager")):
        for found, right in zip(function(own), expected, strict=True):
            same(found + 0, right)
