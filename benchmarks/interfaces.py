"""The time and peak memory of each call that users make, on a small input and on one ten times as large.

    python benchmarks/interfaces.py [PATTERN ...]

The first table has each call on the input that it grows with. The second has each feature, on 3 tanks and on 30.
Each row and size gets a new process on one thread, so a call's time includes what it is the first to import.
Needs an idle machine.
"""

import argparse
import contextlib
import fnmatch
import functools
import multiprocessing
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import tanks
from tanks import Tanks

import tianshou_ext as tx

Figures = dict[str, float]
Call = Callable[[], object]


def seconds(call: Call, repeats: int = 1) -> float:
    began = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - began) / repeats


def trained(steps: int = 2000) -> "tx.Run":
    return tx.train("ppo", Tanks, steps=steps, progress=False)


def command(steps: int) -> Call:
    words = [sys.executable, "-m", "tianshou_ext", "train", "ppo", "tanks:Tanks", "--steps", str(steps)]
    return lambda: subprocess.run(words, check=True, capture_output=True)


def plain_tianshou(steps: int) -> Call:
    def train() -> None:
        ppo = tx.PPO.from_spaces(Tanks().observation_space, Tanks().action_space, recipe="auto")
        from tianshou.env import DummyVectorEnv
        from tianshou.trainer import OnPolicyTrainerParams

        collector = tx.FastCollector(ppo, DummyVectorEnv([Tanks] * 8), tx.FastReplayBuffer(2048, 8))
        quiet = {"verbose": False, "show_progress": False, "max_epochs": 1}
        ppo.run_training(OnPolicyTrainerParams(training_collector=collector, epoch_num_steps=steps, **quiet))

    return train


def read_logs(rows: int) -> Call:
    frame, columns = tanks.history(3, 100)
    with Path("logs.csv").open("w") as file:
        for lap in range(-(-rows // len(frame))):
            frame.assign(episode=frame.episode + 100 * lap).round(3).to_csv(file, index=False, header=not lap)
    return lambda: tx.read_logs("logs.csv", **columns)


def resume(rows: int) -> Call:
    """It loads a full buffer, takes a few steps and saves it again."""
    idle = {"updates_per_step": 0.001, "num_envs": 16, "buffer_size": rows, "verdict_episodes": 0, "progress": False}
    run = tx.train("dqn", functools.partial(tanks.switched, 3), steps=rows, **idle)
    return lambda: tx.resume(run.path, steps=rows + 100, env=functools.partial(tanks.switched, 3))


def act_batch(rows: int) -> Call:
    return functools.partial(tx.load(trained()).act_batch, np.tile(Tanks().reset(seed=0)[0], (rows, 1)))


def compare(episodes: int) -> Call:
    return functools.partial(tx.compare, {"agent": trained(), "rule": tanks.top_up}, episodes=episodes)


CALLS: dict[str, tuple[int, str, Callable[[int], Call]]] = {
    "the command": (10_000, "steps", command),
    "`train`": (10_000, "steps", lambda steps: functools.partial(trained, steps)),
    "plain Tianshou": (10_000, "steps", plain_tianshou),
    "`check`": (1000, "steps an episode", lambda hours: lambda: tx.check(lambda: Tanks(3, hours), quiet=True)),
    "`compare`": (100, "episodes", compare),
    "`report`": (50, "episodes", lambda episodes: functools.partial(tx.report, trained(), episodes=episodes)),
    "`act_batch`": (10_000, "rows", act_batch),
    "`read_logs`": (100_000, "rows", read_logs),
    "`resume`": (100_000, "rows in the buffer", resume),
}

FEATURES: dict[str, tuple[str, Callable[[int], Any], int, dict[str, Any]]] = {
    "`ppo`": ("ppo", Tanks, 20_000, {}),
    "`dqn`": ("dqn", tanks.switched, 10_000, {}),
    "`redq`": ("redq", Tanks, 1000, {}),
    "`recurrent-ppo`": ("recurrent-ppo", Tanks, 20_000, {}),
    "`rnn-sac`": ("rnn-sac", Tanks, 1000, {}),
    "`mappo`": ("mappo", tanks.Crew, 10_000, {}),
    "`maddpg`": ("maddpg", tanks.Crew, 2000, {}),
    "`ppo` from a rule": ("ppo", Tanks, 20_000, {"start_from": tanks.top_up}),
    "`ppo` with a limit": ("ppo", Tanks, 20_000, {"limits": {"cost": 1}}),
    "`ppo` with novelty": ("ppo", Tanks, 20_000, {"novelty": 1.0}),
    "`redq` with goals": ("redq", tanks.Levels, 1000, {}),
    "`ppo` from logs": ("ppo", Tanks, 100_000, {}),
}


def time_call(name: str, scale: int) -> Figures:
    size, _, prepared = CALLS[name]
    return {"seconds": seconds(prepared(size * scale))}


def time_feature(name: str, scale: int) -> Figures:
    algorithm, kind, steps, settings = FEATURES[name]
    make = source = functools.partial(kind, 3 * scale)
    obs = make().reset(seed=0)[0]
    obs = {f"agent_{i}": own for i, own in enumerate(obs)} if kind is tanks.Crew else obs
    if "logs" in name:
        frame, columns = tanks.history(3 * scale, 100)
        source, obs = tx.read_logs(frame, **columns), frame.iloc[0][columns["observations"]].to_dict()
    settings = settings | {"steps": steps, "out": "run", "progress": False}
    figures = {"train, s": seconds(lambda: tx.train(algorithm, source, **settings))}
    agent = tx.load("run")
    figures["act, µs"] = 1e6 * seconds(lambda: agent.act(obs, reward=0.0), 1000)
    figures["export, s"] = seconds(lambda: tx.export("run"))
    figures["ONNX, µs"] = 1e6 * sum(seconds(onnx_call(file), 1000) for file in Path("run").glob("*.onnx"))
    figures["compare, s"] = seconds(lambda: tx.compare({"agent": "run", "random": "random"}, env=make))
    figures["report, s"] = seconds(lambda: tx.report("run", env=make, baseline=settings.get("start_from")))
    return figures


def onnx_call(file: Path) -> Call:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    model = onnxruntime.InferenceSession(file, options)
    kinds = {"tensor(float)": np.float32, "tensor(double)": np.float64}
    inputs = {own.name: np.zeros([1, *own.shape[1:]], kinds[own.type]) for own in model.get_inputs()}
    return lambda: model.run(None, inputs)


def in_a_folder(timed: Callable[[str, int], Figures], name: str, scale: int) -> Figures:
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        figures = timed(name, scale)
    kilobytes = max(resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return figures | {"peak MB": kilobytes / 1024}


def table(timed: Callable[[str, int], Figures], rows: dict[str, str]) -> Iterator[str]:
    """`rows` has the label of each name. A cell gives the small input's figure, and then the large one's."""
    for index, (name, label) in enumerate(rows.items()):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
            small, large = pool.map(functools.partial(in_a_folder, timed, name), (1, 10))
        if not index:
            yield f"\n| | {' | '.join(small)} |\n|---|{'--:|' * len(small)}"
        cells = ["; ".join(f"{float(f'{own[key]:.2g}'):,g}" for own in (small, large)) for key in small]
        yield f"| {label} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("patterns", nargs="*", default=["*"], metavar="PATTERN")
    patterns = parser.parse_args().patterns
    folders = [str(Path(__file__).resolve().parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    os.environ |= {"OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(folders)}
    calls = {name: f"{name}, {size:,} {unit}" for name, (size, unit, _) in CALLS.items()}
    for timed, rows in ((time_call, calls), (time_feature, {name: name for name in FEATURES})):
        wanted = {
            name: rows[name] for name in rows if any(fnmatch.fnmatch(name.replace("`", ""), own) for own in patterns)
        }
        for line in table(timed, wanted):
            print(line, flush=True)


if __name__ == "__main__":
    main()
