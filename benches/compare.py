#!/usr/bin/env python3
"""Builds symcoll, installs its rivals under target/rivals, times them all, and prints the ratios.

It needs gcc, micromamba and idle cores. The contenders take turns for several rounds, and the round
with the median ratio is shown. So a machine that changes speed midway favours nobody.
"""

import argparse
import csv
import os
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import geometric_mean

ROOT = Path(__file__).resolve().parents[1]
SOURCES, HOME = ROOT / "benches/rivals", ROOT / "target/rivals"
OURS = HOME / "symcoll/bin"
OPENMPI, MPICH, INTEL, TORCH = (HOME / name for name in ("openmpi", "mpich", "impi", "torch"))
OPS = ["allreduce", "broadcast", "alltoall", "allgather", "reduce_scatter"]
OPTIMISE = ["-O3", "-march=native"]

# Microseconds, by operation and bytes.
Times = dict[tuple[str, int], float]
Contenders = dict[str, Callable[[], Times]]


def run(*command: object, **variables: object) -> str:
    words = [str(word) for word in command]
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    done = subprocess.run(words, env=environment, capture_output=True, text=True, timeout=1800)
    if done.returncode:
        sys.exit(f"{' '.join(words)} failed: {done.stderr.strip()[-500:]}")
    return done.stdout


def timed(*command: object, **variables: object) -> Times:
    rows = csv.reader(run(*command, **variables).splitlines())
    return {(op, int(size)): float(time) for op, size, time in rows}


def pip(prefix: Path, *packages: object) -> None:
    run(sys.executable, "-m", "venv", prefix)
    run(prefix / "bin/pip", "install", "-q", *packages)


def build(prefix: Path, source: str, *libraries: str) -> Path:
    """Installs an MPI if need be, and compiles `source` against it."""
    if not (prefix / "include/mpi.h").exists():
        if prefix == INTEL:
            pip(prefix, "impi-rt", "impi-devel")
        else:
            run("micromamba", "create", "-qy", "-p", prefix, "-c", "conda-forge", prefix.name)
    paths = [f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib"]
    program = prefix / f"time_{source}"
    run("gcc", *OPTIMISE, SOURCES / f"{source}.c", *paths, *libraries, "-lmpi", "-o", program)
    return program


def mca(**settings: object) -> dict[str, object]:
    return {f"OMPI_MCA_{name}": value for name, value in settings.items()}


def bench(flags: argparse.Namespace, op: str, memory: str, transport: str) -> Times:
    sweep = ["-b", 64, "-e", flags.max_bytes, "--ranks", flags.ranks, "--mode", flags.mode]
    command = [OURS / "symcoll", "bench", "--op", op, "--memory", memory, *sweep, "--format", "csv"]
    rows = csv.DictReader(run(*command, SYMCOLL_TRANSPORT=transport).splitlines())
    apart = (row for row in rows if row["in_place"] == "false")
    return {(op, int(row["bytes"])): float(row["time_us"]) for row in apart}


def against_mpi(flags: argparse.Namespace, op: str) -> tuple[Contenders, Contenders]:
    transport = "fabric" if flags.network else "auto"
    ours: Contenders = {
        f"symcoll, {name} memory": partial(bench, flags, op, memory, transport)
        for name, memory in [("symmetric", "symmetric"), ("ordinary", "private")]
    }

    def mpi(prefix: Path, *options: str, **variables: object) -> Callable[[], Times]:
        launch = [prefix / "bin/mpiexec", *options, "-np", flags.ranks, build(prefix, "mpi")]
        return partial(timed, *launch, flags.mode, flags.max_bytes, op, **variables)

    openmpi = partial(mpi, OPENMPI, "--allow-run-as-root", "--oversubscribe")
    if flags.network:
        tcp = mca(pml="ob1", btl="self,tcp", btl_tcp_if_include="lo", coll="^sm,han")
        return {"Open MPI": openmpi(**tcp)}, ours
    ucx = mca(pml="ucx", pml_ucx_tls="any", pml_ucx_devices="any", btl="self,sm")
    ucc = mca(coll_ucc_enable=1, coll_ucc_priority=100)
    intel = {"I_MPI_ROOT": INTEL, "I_MPI_FABRICS": "shm", "I_MPI_HYDRA_IFACE": "lo"}
    rivals = {
        "Open MPI": openmpi(**mca(pml="ob1", btl="self,sm")),
        "Open MPI with UCC": openmpi(UCX_TLS="sm,self", **ucx, **ucc),
        "Intel MPI": mpi(INTEL, PATH=f"{INTEL}/bin:{os.environ['PATH']}", **intel),
    }
    # MPICH never yields its core, so it takes milliseconds a call where ranks share one.
    if flags.ranks <= len(os.sched_getaffinity(0)):
        rivals["MPICH"] = mpi(MPICH, "-iface", "lo", "-bind-to", "core", UCX_TLS="sm,self")
    return rivals, ours


def against_shmem() -> tuple[Contenders, Contenders]:
    theirs = [OPENMPI / "bin/oshrun", "--allow-run-as-root", "-np", 2]
    run(OURS / "oshcc", *OPTIMISE, SOURCES / "shmem.c", "-o", HOME / "time_shmem")
    return (
        {
            "Open MPI": partial(
                timed, *theirs, build(OPENMPI, "shmem", "-loshmem"), UCX_TLS="sm,self"
            )
        },
        {"symcoll": partial(timed, OURS / "oshrun", "-np", 2, HOME / "time_shmem")},
    )


def against_gloo(flags: argparse.Namespace) -> tuple[Contenders, Contenders]:
    pip(TORCH, "torch", "numpy", ROOT)
    launch = [TORCH / "bin/torchrun", "--master-addr=127.0.0.1", f"--nproc-per-node={flags.ranks}"]
    time = partial(timed, *launch, SOURCES / "torch_calls.py", GLOO_SOCKET_IFNAME="lo")
    transport = "fabric" if flags.network else "auto"
    return (
        {"Gloo": partial(time, "gloo", flags.max_bytes)},
        {"symcoll": partial(time, "symcoll", flags.max_bytes, SYMCOLL_TRANSPORT=transport)},
    )


def race(rivals: Contenders, ours: Contenders, rounds: int) -> dict[str, Times]:
    """Prints each of our contenders beside the best rival, and returns everyone's times."""

    def fastest(times: dict[str, Times]) -> dict[tuple[str, int], tuple[float, str]]:
        keys = sorted(times[next(iter(ours))])
        return {key: min((times[name][key], name) for name in rivals) for key in keys}

    def ratios(times: dict[str, Times], *names: str) -> list[float]:
        return [us / times[name][key] for name in names for key, (us, _) in fastest(times).items()]

    results = [{name: time() for name, time in (rivals | ours).items()} for _ in range(rounds)]
    times = sorted(results, key=lambda times: geometric_mean(ratios(times, *ours)))[rounds // 2]
    print(f"\n{'':15}{'bytes':>9} {'best rival, us':>31}", *(f"{name:>26}" for name in ours))
    for key, (us, rival) in fastest(times).items():
        cells = (f"{times[name][key]:19.3f} {us / times[name][key]:5.2f}x" for name in ours)
        print(f"{key[0]:15}{key[1]:9} {rival:>19} {us:11.3f}", *cells)
    for name in ours:
        own = ratios(times, name)
        print(f"{name}: geometric mean {geometric_mean(own):.2f}, worst {min(own):.2f}")
    return times


def plot(times: dict[str, Times], title: str, file: Path) -> None:
    from matplotlib import pyplot

    pyplot.rcParams["svg.fonttype"] = "none"
    figure, (latency, bandwidth) = pyplot.subplots(1, 2, figsize=(10, 4), layout="constrained")
    for name, own in times.items():
        sizes, width = [size for _, size in own], 2.5 if "symcoll" in name else 1
        latency.plot(sizes, list(own.values()), label=name, linewidth=width)
        bandwidth.plot(sizes, [size / us / 1e3 for (_, size), us in own.items()], linewidth=width)
    ticks = {64: "64 B", 1 << 10: "1 KiB", 1 << 15: "32 KiB", 1 << 20: "1 MiB", 1 << 26: "64 MiB"}
    for axes, label in [(latency, "Latency, µs"), (bandwidth, "Bandwidth, GB/s")]:
        axes.set(xscale="log", ylabel=label)
        axes.set_xticks(list(ticks), list(ticks.values()))
        axes.minorticks_off()
        axes.grid(alpha=0.3)
    latency.set(yscale="log")
    latency.legend()
    figure.suptitle(title)
    figure.savefig(file, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rival", choices=["mpi", "gloo", "shmem"], nargs="?", default="mpi")
    parser.add_argument("--op", choices=OPS, action="append", help="against MPI; default: all")
    parser.add_argument("--mode", choices=["fresh", "step", "loop"], default="fresh")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--max-bytes", type=int, default=64 << 20)
    parser.add_argument("--network", action="store_true", help="use loopback TCP")
    parser.add_argument("--plot", type=Path, help="draw the first --op; needs matplotlib")
    flags = parser.parse_args()
    run(ROOT / "bindings/c/install", OURS.parent)
    if flags.rival != "mpi":
        race(*(against_gloo(flags) if flags.rival == "gloo" else against_shmem()), flags.rounds)
        return
    ops = flags.op or OPS
    times = [race(*against_mpi(flags, op), flags.rounds) for op in ops]
    if flags.plot:
        plot(times[0], f"{ops[0]} of f32 on {flags.ranks} ranks", flags.plot)


if __name__ == "__main__":
    main()
