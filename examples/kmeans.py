"""K-means in NumPy, on points spread over ranks: `symcoll run -n 4 -- python kmeans.py`."""

import numpy as np

import symcoll

CLUSTERS, DIMENSIONS, POINTS = 8, 16, 20_000

world = symcoll.init()
truth = 10 * np.random.default_rng(0).normal(size=(CLUSTERS, DIMENSIONS))
random = np.random.default_rng(1 + world.rank)
points = truth[np.arange(POINTS) % CLUSTERS] + random.normal(size=(POINTS, DIMENSIONS))

centres = points[:CLUSTERS].copy()
world.broadcast(centres, root=0)
for _ in range(10):
    nearest = ((centres**2).sum(1) - 2 * points @ centres.T).argmin(1)
    members = np.eye(CLUSTERS)[nearest]
    sums, counts = members.T @ points, members.sum(0)
    request = world.start.allreduce(sums)
    world.allreduce(counts)
    request.wait()
    centres = sums / counts[:, None]

error = np.abs(centres - truth).max()
assert error < 0.2 and counts.sum() == POINTS * world.size
if world.rank == 0:
    print(f"{POINTS * world.size} points: every centre is within {error:.3f} of the truth")
world.close()
