"""Running a sweep's trials, each in its own process here or as a Ray task."""

import collections
import contextlib
import dataclasses
import itertools
import json
import math
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch

from tianshou_ext.engine.device import resolve_device
from tianshou_ext.engine.machine import available_memory, usable_cores
from tianshou_ext.engine.process import deferred_signals, interruption
from tianshou_ext.envs.copies import shared_copies
from tianshou_ext.envs.vector.local_ray import borrowed_ray, running_ray
from tianshou_ext.envs.vector.portable import portable
from tianshou_ext.errors import TrainingError, UsageError
from tianshou_ext.inference.evaluation import AFTER_TRAINING, Evaluation, costs_of, replay_run, scores_of
from tianshou_ext.judging.play.arena import open_arena
from tianshou_ext.judging.play.contest import NAMES, Contest
from tianshou_ext.plan.plan import Plan
from tianshou_ext.store.archive import atomic_write
from tianshou_ext.store.config_file import CONFIG
from tianshou_ext.store.folder import Run, never_began
from tianshou_ext.store.plans import saved_plan
from tianshou_ext.training.train import continue_run, start

_SCORE = "score.json"
_GIVEN_AGAIN = ("env_kwargs", "eval_env", "eval_env_kwargs", "callbacks", "logger", "baseline")
_DIED = "Its process died"
_LONGEST_START = 10.0
_SCORING_SECONDS = 2.5
_RUN_BYTES = 1e9
_RAY_RETRIES = 3
_POLL_SECONDS = 0.05
_ORPHAN_SECONDS = 5
_PARENT_POLL_SECONDS = 0.5
_SAVING_SECONDS = 120


@dataclass(frozen=True)
class Trial:
    plan: Plan
    episodes: int
    episode_seed: int = 0
    deadline: float = math.inf
    """On the wall clock, which a cluster's nodes share. `max_seconds` ends before it."""

    @property
    def folder(self) -> Path:
        return Path(self.plan.run.out or "")

    @property
    def error_file(self) -> Path:
        """Beside the run folder, which a trial that fails early does not have."""
        return self.folder.with_name(f"{self.folder.name}.error.txt")

    @property
    def has_died(self) -> bool:
        """Whether its process ended with no error of the run's own."""
        return self.error_file.exists() and self.error_file.read_text("utf-8").startswith(_DIED)

    def _in_time(self) -> Plan:
        """With a deadline, `max_seconds` also covers starting the process, and scoring the policy."""
        if self.deadline == math.inf or not (seconds := self.plan.run.max_seconds):
            return self.plan
        since_start = min(time.time() - psutil.Process().create_time(), _LONGEST_START)
        left = min(seconds - since_start, self.deadline - time.time()) - _SCORING_SECONDS
        return self.plan.setting(max_seconds=max(left, seconds / 10))

    def score(self) -> float | None:
        """None until the trial has trained for its steps and been scored on its episodes."""
        with contextlib.suppress(OSError, ValueError, KeyError):
            saved = json.loads((self.folder / _SCORE).read_text("utf-8"))
            if (saved["steps"], saved["episodes"]) == (self.plan.run.steps, self.episodes):
                return saved["score"]
        return None

    def episodes_of(self, what: str) -> Any:
        """What was saved of each episode: "scores", "less_baseline", "costs" or "baseline_costs". Or None."""
        return json.loads((self.folder / _SCORE).read_text("utf-8")).get(what)

    def _beside_baseline(self) -> dict[str, Evaluation]:
        plan = self.plan.held_out()
        stream = (self.episode_seed, AFTER_TRAINING)
        with open_arena(plan, min(self.episodes + 1, plan.run.eval_envs), stream) as arena:
            baseline = arena.player(plan.run.baseline, NAMES["baseline"])
            contest = Contest(
                arena, {"agent": arena.own_player(self.folder), "baseline": baseline}, stream, self.episodes
            )
            contest.play_up_to(self.episodes)
            return dict(zip(("costs", "baseline_costs"), map(arena.evaluation, contest.played.values()), strict=True))

    def run(self) -> None:
        """Do what is missing. A failure is written down, not raised."""
        plan = self.plan
        try:
            again: dict[str, Any] = {name: plan.values()[name] for name in ("encoder", "wrappers", "opponents")}
            if not (self.folder / CONFIG).exists() or never_began(self.folder):
                with shared_copies():
                    start(self._in_time())
            elif not (run := Run(self.folder)).stop_reason:
                given = {name: plan.values()[name] for name in _GIVEN_AGAIN}
                saved = dataclasses.replace(saved_plan(run, plan.env, **again, **given), references=plan.references)
                steps = None if "steps" in plan.open else plan.run.steps
                continue_run(run, saved.with_run(steps=steps), plan.run.device, False, plan.run.rule)
            if plan.run.baseline is None:
                again |= {"env": plan.held_out().env, "env_kwargs": plan.held_out().run.env_kwargs}
                played = {"costs": replay_run(self.folder, self.episodes, self.episode_seed, False, again)}
            else:
                played = self._beside_baseline()
            scores = scores_of(played["costs"], plan)
            result: dict[str, object] = {"score": scores.mean(), "steps": plan.run.steps, "episodes": self.episodes}
            result["scores"] = scores.tolist()
            if plan.run.baseline is not None:
                result["less_baseline"] = (scores - scores_of(played["baseline_costs"], plan)).tolist()
            if plan.run.limits:
                for name, own in played.items():
                    result[name] = {key: costs.tolist() for key, costs in costs_of(own, plan.run.limits).items()}
            with atomic_write(self.folder / _SCORE) as file:
                file.write(json.dumps(result).encode())
        except Exception as error:
            self.fail(str(error) if isinstance(error, UsageError | TrainingError) else traceback.format_exc())

    def fail(self, reason: str) -> None:
        if not self.error_file.exists():
            self.error_file.write_text(reason, "utf-8")


def default_workers(plans: Sequence[Plan], gpus_per_trial: float) -> int:
    """One per core. On GPUs, where each process takes memory for its own context, one per GPU or per share of it."""
    most = usable_cores() // max(plan.run.threads or 1 for plan in plans)
    if named := {plan.run.device for plan in plans if resolve_device(plan.run.device).type == "cuda"}:
        gpus = torch.cuda.device_count() if named & {"auto", "cuda"} else len(named)
        most = min(most, int(gpus / (gpus_per_trial or 1)))
    return max(1, most)


@contextlib.contextmanager
def workers_for(plan: Plan, ray: bool | str) -> Iterator[int]:
    """How many runs like this one can train at once. A Ray stays up meanwhile."""
    if not ray:
        yield max(min(default_workers([plan], 0), int(available_memory() / _RUN_BYTES)), 1) if plan.rivals else 1
        return
    with borrowed_ray(None if ray is True else ray) as cluster:
        yield max(int(cluster.cluster_resources().get("CPU", 1)), 1)


def run_locally(waiting: collections.deque[Trial], workers: int) -> Generator[Trial, None, None]:
    """Yields each trial as it ends, when more may be added. After a signal, every worker saves before this returns."""
    running = dict[subprocess.Popen, Trial]()
    # A fresh interpreter, since multiprocessing would either fork torch or import the user's script again.
    start_up = "from tianshou_ext.imports import import_part; import_part('experiments.workers', own_process=True)"
    command = [sys.executable, "-c", f"{start_up}._work({os.getpid()})"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(os.path.abspath(path) for path in sys.path)}
    gpus = dict[subprocess.Popen, str]()
    with deferred_signals() as signals:
        try:
            while (waiting or running) and not signals:
                while waiting and len(running) < workers:
                    payload = portable(waiting[0])
                    gpu = _least_busy_gpu(waiting[0], [gpus[p] for p in running])
                    placed = environment | ({"CUDA_VISIBLE_DEVICES": gpu} if gpu else {})
                    process = subprocess.Popen(command, stdin=subprocess.PIPE, env=placed)
                    running[process] = waiting.popleft()
                    gpus[process] = gpu
                    assert process.stdin is not None
                    with contextlib.suppress(BrokenPipeError):
                        process.stdin.write(payload)
                        process.stdin.flush()
                time.sleep(_POLL_SECONDS)
                for process in [process for process in running if process.poll() is not None and not signals]:
                    if process.returncode:
                        running[process].fail(f"{_DIED} with exit code {process.returncode}.")
                    process.communicate()
                    yield running.pop(process)
        finally:
            _ask_to_stop(list(running), by_console=signal.SIGINT in signals)
            for process in running:
                process.wait()
                process.communicate()
    if signals:
        raise interruption(signals[0])


def _ask_to_stop(processes: list[subprocess.Popen], by_console: bool) -> None:
    """On Windows, terminating kills at once, and a Ctrl-C has reached the trials by itself. They get time to save."""
    for process in processes:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_SAVING_SECONDS if by_console and sys.platform == "win32" else 0)
        process.terminate()


def _usable_gpus(trial: Trial) -> list[str]:
    """None if the trial names its own device."""
    count = torch.cuda.device_count() if trial.plan.run.device in ("auto", "cuda") else 0
    return os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(",")[:count]


def _least_busy_gpu(trial: Trial, busy: list[str]) -> str:
    return min(_usable_gpus(trial), key=busy.count, default="")


def _work(parent: int) -> None:
    with contextlib.suppress(KeyboardInterrupt):
        trial = pickle.load(sys.stdin.buffer)
        threading.Thread(target=_end_with_parent, args=(parent,), daemon=True).start()
        trial.run()


def _end_with_parent(parent: int) -> None:
    """It polls, since on Windows a thread that waits on stdin blocks every later load of a DLL."""
    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(parent)
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(_PARENT_POLL_SECONDS)
    signal.raise_signal(signal.SIGTERM)  # The run saves, unless its env hangs.
    time.sleep(_ORPHAN_SECONDS)
    os._exit(1)


def _ray_task(payload: bytes, directory: str, number: int, has_gpu: bool) -> None:
    if directory not in sys.path:
        sys.path.append(directory)  # Where the user's env module is, if it is not installed.
    trial = pickle.loads(payload)
    if not has_gpu:
        _choose_gpu(trial, number)
    trial.run()


def _choose_gpu(trial: Trial, number: int) -> None:
    """Newer Rays show every GPU to a task that reserved none. It takes one only if asked to, each in turn."""
    if trial.plan.run.device == "auto":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif gpus := _usable_gpus(trial):
        os.environ["CUDA_VISIBLE_DEVICES"] = gpus[number % len(gpus)]


def run_on_ray(
    waiting: collections.deque[Trial], address: str | None, cpus: float, gpus: float
) -> Generator[Trial, None, None]:
    """Ray starts a trial again if its worker dies, and the trial resumes from its checkpoint."""
    new = address is None and not ("ray" in sys.modules and sys.modules["ray"].is_initialized())
    with borrowed_ray(address) as ray:
        have = ray.cluster_resources()
        if new and (cpus > have.get("CPU", 0) or gpus > have.get("GPU", 0)):
            raise UsageError(
                f"Each trial asks for {cpus} CPUs and {gpus} GPUs, but Ray has "
                f"{have.get('CPU', 0)} and {have.get('GPU', 0)}."
            )
        task = ray.remote(num_cpus=cpus, num_gpus=gpus, max_retries=_RAY_RETRIES, max_calls=1)(_ray_task)
        running: dict[Any, Trial] = {}
        numbers = itertools.count()
        try:
            while waiting or running:
                while waiting:
                    trial = waiting.popleft()
                    running[task.remote(portable(trial), os.getcwd(), next(numbers), gpus > 0)] = trial
                (done,), _ = running_ray().wait(list(running))
                try:
                    running_ray().get(done)
                except ray.exceptions.RayError as error:
                    running[done].fail(str(error))
                yield running.pop(done)
        finally:
            if ray.is_initialized():
                for reference in running:
                    ray.cancel(reference)
