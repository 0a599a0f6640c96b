"""Env steps per second of training, for this package and the installed peers, on one core.

    python benchmarks/speed.py [JOB ...] [--rounds 5] [--against another/checkout]

Each contender lives in its own process, and they take turns. "Start-up" is importing and building.
"First steps" is the untimed stretch that holds the warm-up and any compiling. Needs an idle machine.
"""

import argparse
import importlib.util
import multiprocessing
import os
import resource
import statistics
import sys
import time
from multiprocessing.connection import Connection

from contenders import CONTENDERS

JOBS = {
    # (steps before timing, steps per round, peers)
    "dqn": (1200, 3000, ["Tianshou", "Stable-Baselines3", "SBX"]),
    "ppo": (4096, 6144, ["Tianshou", "Stable-Baselines3", "SBX"]),
    "recurrent-ppo": (4096, 2048, ["sb3-contrib"]),
    "envpool": (16384, 16384, ["Stable-Baselines3"]),
    "mappo": (2000, 1000, ["TorchRL", "the env alone"]),
    "redq": (301, 4, ["Tianshou"]),
    "maddpg": (1200, 2000, ["TorchRL", "the env alone"]),
    "dqn-pong": (240, 40, ["Tianshou", "Stable-Baselines3"]),
    "ppo-pong": (1024, 1024, ["Stable-Baselines3"]),
    "ppo-batched": (98_304, 98_304, ["rsl_rl"]),
    "dqn-auto": (1200, 1600, []),
    "ppo-auto": (4096, 4096, []),
    "redq-auto": (2020, 100, []),
    "rnn-sac-auto": (2064, 192, []),
    "recurrent-ppo-auto": (2048, 4096, []),
    "maddpg-auto": (2200, 1000, []),
    "mappo-auto": (2048, 2048, []),
}
MODULES = {"Stable-Baselines3": "stable_baselines3", "sb3-contrib": "sb3_contrib", "SBX": "sbx", "TorchRL": "torchrl"}
MODULES |= {"rsl_rl": "rsl_rl"}


def serve(pipe: Connection, name: str, job: str, device: str, checkout: str | None) -> None:
    """Build a contender, then train on request, answering with the seconds taken and the peak memory."""
    if hasattr(os, "sched_setaffinity") and os.environ.get("OMP_NUM_THREADS") == "1":
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    sys.stdout = sys.stderr = open(os.devnull, "w")  # noqa: SIM115
    sys.path[:0] = [checkout] if checkout else []
    started = time.perf_counter()
    try:
        train = CONTENDERS[name](job, device)
        while True:
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
            pipe.send((time.perf_counter() - started, peak))
            steps, started = pipe.recv(), time.perf_counter()
            if not steps:
                return
            train(steps)
    finally:
        sys.stderr = sys.__stderr__


def race(job: str, rounds: int, peers: list[str], against: str | None) -> None:
    first_steps, steps, rivals = JOBS[job]
    installed = [name for name in rivals if name in peers and importlib.util.find_spec(MODULES.get(name, "tianshou"))]
    context, pipes, processes, startup, first = multiprocessing.get_context("spawn"), {}, [], {}, {}
    entries: dict[str, tuple[str, str | None]] = {name: (name, None) for name in ["ours", "ours, compiled", *installed]}
    entries |= {name.replace("ours", "the other checkout"): (name, against) for name in list(entries)[:2] if against}
    for name, (contender, checkout) in entries.items():
        pipes[name], theirs = context.Pipe()
        processes.append(context.Process(target=serve, args=(theirs, contender, job, "cpu", checkout)))
        processes[-1].start()
        theirs.close()
        startup[name] = pipes[name].recv()[0]
        pipes[name].send(first_steps)
        first[name] = pipes[name].recv()[0]
    speeds: dict[str, list[float]] = {name: [] for name in pipes}
    memory = {}
    for _ in range(rounds):
        for name, pipe in pipes.items():
            pipe.send(steps)
            seconds, memory[name] = pipe.recv()
            speeds[name].append(steps / seconds)
    for pipe, process in zip(pipes.values(), processes, strict=True):
        pipe.send(0)
        process.join()
    median = {name: statistics.median(values) for name, values in speeds.items()}
    for name, speed in median.items():
        ratios = [f"{median[own] / speed:.2f}" if own in median else "" for own in ("ours", "ours, compiled")]
        cells = [job, name, f"{speed:,.0f}" if speed > 100 else f"{speed:.2f}", *ratios]
        print(
            "|",
            " | ".join([*cells, f"{startup[name]:.1f}", f"{first[name]:.1f}", f"{memory[name]:,.0f}"]),
            "|",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("jobs", nargs="*", metavar="JOB")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--peers", nargs="*", default=list(CONTENDERS), help="only these, of those installed")
    parser.add_argument("--against", metavar="FOLDER", help="another version of this package, to time beside it")
    parser.add_argument("--no-peers", dest="peers", action="store_const", const=[])
    args = parser.parse_args()
    if set(args.jobs) - set(JOBS):
        parser.error(f"the jobs are {', '.join(JOBS)}")
    os.environ.update(dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1"))
    print("| job | library | steps/s | ours / it | compiled / it | start-up, s | first steps, s | peak MB |")
    print("|---|---|--:|--:|--:|--:|--:|--:|")
    for job in args.jobs or JOBS:
        if job == "envpool" and not importlib.util.find_spec("envpool"):
            print("| envpool | not installed |")
        else:
            race(job, args.rounds, args.peers, args.against)


if __name__ == "__main__":
    main()
