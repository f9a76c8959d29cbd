"""Data-parallel training: `torchrun --nproc-per-node 2 examples/ddp.py [--backend gloo]`.

A network learns to imitate a random teacher. The only line about symcoll is its import.
"""

import argparse
import time

import torch
import torch.distributed as dist
from torch import nn

import symcoll.torch  # noqa: F401  (torch 2.14 and later need no import)

WIDTH, CLASSES, BATCH = 512, 10, 32


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="symcoll")
    parser.add_argument("--steps", type=int, default=300)
    arguments = parser.parse_args()
    dist.init_process_group(arguments.backend)

    torch.manual_seed(0)
    teacher = torch.randn(WIDTH, CLASSES)
    hidden = [layer for _ in range(3) for layer in (nn.Linear(WIDTH, WIDTH), nn.ReLU())]
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*hidden, nn.Linear(WIDTH, CLASSES)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)

    torch.manual_seed(1 + dist.get_rank())
    losses = []
    started = time.perf_counter()
    for _ in range(arguments.steps):
        samples = torch.randn(BATCH, WIDTH)
        loss = nn.functional.cross_entropy(model(samples), (samples @ teacher).argmax(1))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    rate = arguments.steps / (time.perf_counter() - started)

    weights = nn.utils.parameters_to_vector(model.parameters()).detach()
    first = weights.clone()
    dist.broadcast(first, 0)
    assert torch.equal(weights, first), "the ranks' weights have drifted apart"
    if dist.get_rank() == 0:
        early, late = sum(losses[:20]) / 20, sum(losses[-20:]) / 20
        print(f"{arguments.backend}: loss {early:.3f} -> {late:.3f}, {rate:.1f} steps/s")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
