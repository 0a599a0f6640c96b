"""All that needs a GPU, in at most 8 minutes and with no network: the CUDA tests, and then the speed of training.

    python benchmarks/cuda.py [JOB ...] [--out cuda.md]

Each result goes into the file as it comes. Whatever fails or takes too long is noted there, and the rest goes on.
The contenders of a job start together and are then timed in turn. Peers that are not installed are left out.
"""

import argparse
import contextlib
import importlib.util
import multiprocessing
import subprocess
import sys
import time
from multiprocessing.connection import Connection
from pathlib import Path

import psutil
import torch
from speed import JOBS, MODULES, serve

SECONDS = 460
TEST_SECONDS = 150
JOB_SECONDS = 50
TIMED_SECONDS = 2.5
"""For each contender."""
IN_ORDER = ["redq", "dqn-pong", "ppo-pong", "ppo-batched", *(job for job in JOBS if job.endswith("-auto"))]
TEST_PARTS = ("agrees", "learns", "together", "not (agrees or learns or together)")
"""They run side by side."""
ROOT = Path(__file__).parents[1]


def note(file: Path, text: str) -> None:
    print(text, flush=True)
    with file.open("a") as lines:
        lines.write(f"{text}\n")


def stop(process_id: int) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        for process in [*psutil.Process(process_id).children(recursive=True), psutil.Process(process_id)]:
            process.kill()


def run_tests(file: Path) -> bool:
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "test/engine/test_cuda.py"]
    ends = time.monotonic() + TEST_SECONDS
    runs = [
        subprocess.Popen([*command, "-k", part], cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        for part in TEST_PARTS
    ]
    for part, run in zip(TEST_PARTS, runs, strict=True):
        try:
            output = run.communicate(timeout=max(ends - time.monotonic(), 1))[0]
        except subprocess.TimeoutExpired:
            stop(run.pid)
            output = f"{run.communicate()[0]}\nStopped after {TEST_SECONDS} s."
        shown = output.strip() if run.returncode else output.strip().splitlines()[-1]
        note(file, f"Tests, {part}:\n```text\n{shown}\n```")
    return not any(run.returncode for run in runs)


def answer(pipe: Connection, ends: float) -> float:
    if not pipe.poll(max(ends - time.monotonic(), 0)):
        raise TimeoutError
    return pipe.recv()[0]


def steps_per_second(pipe: Connection, steps: int, ends: float) -> float:
    """Over rounds that double, so that a fast contender's last one is long."""
    while True:
        pipe.send(steps)
        if (seconds := answer(pipe, ends)) > TIMED_SECONDS / 3:
            return steps / seconds
        steps *= 2


def race(job: str, device: str, file: Path, ends: float) -> bool:
    first_steps, steps, peers = JOBS[job]
    entries = {"ours": ("ours", device)} | ({"ours, on the CPU": ("ours", "cpu")} if job.endswith("-auto") else {})
    installed = [name for name in peers if name in ("Tianshou", "Stable-Baselines3", "rsl_rl")]
    entries |= {name: (name, device) for name in installed if importlib.util.find_spec(MODULES.get(name, "tianshou"))}
    context = multiprocessing.get_context("spawn")
    pipes, processes, speeds = {}, [], {}
    for name, (contender, place) in entries.items():
        pipes[name], theirs = context.Pipe()
        processes.append(context.Process(target=serve, args=(theirs, contender, job, place, None)))
        processes[-1].start()
        theirs.close()
        pipes[name].send(first_steps)
    for stage in ("starting", "first steps", "timing"):
        for name, pipe in list(pipes.items()):
            try:
                speeds[name] = steps_per_second(pipe, steps, ends) if stage == "timing" else answer(pipe, ends)
            except (EOFError, OSError) as error:
                note(
                    file,
                    f"| {job} | {name} | {'too slow' if isinstance(error, TimeoutError) else 'failed'} in {stage} | |",
                )
                del pipes[name]
    for process in processes:
        stop(process.pid or 0)
    for name in pipes:
        ratio = f"{speeds['ours'] / speeds[name]:.2f}" if "ours" in pipes else ""
        note(file, f"| {job} | {name} | {speeds[name]:,.1f} | {ratio} |")
    return len(pipes) == len(entries)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"only these, and no tests: {', '.join(JOBS)}")
    parser.add_argument("--out", type=Path, default=Path("cuda.md"))
    parser.add_argument("--device", default="cuda", help="cpu tries this script out without a GPU")
    args = parser.parse_args()
    ends = time.monotonic() + SECONDS
    if args.device != "cpu" and not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} finds no CUDA device.")
    where = "the CPU" if args.device == "cpu" else torch.cuda.get_device_name()
    note(
        args.out, f"# {where}, {psutil.cpu_count()} cores, torch {torch.__version__}, Python {sys.version.split()[0]}\n"
    )
    passed = bool(args.jobs) or run_tests(args.out)
    note(args.out, "\n| job | library | env steps/s | ours / it |\n|---|---|--:|--:|")
    for job in args.jobs or IN_ORDER:
        if time.monotonic() < ends:
            passed &= race(job, args.device, args.out, min(ends, time.monotonic() + JOB_SECONDS))
        else:
            note(args.out, f"| {job} | | no time left | |")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
