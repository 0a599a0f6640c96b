"""`steps="auto"`: a first plan from a short trial, then corrections as the run learns its real speed."""

import contextlib
import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
from tianshou.utils.torch_utils import policy_within_training_step

from tianshou_ext.engine.machine import usable_cores
from tianshou_ext.envs.copies import count_extra_steps
from tianshou_ext.inference.evaluation import Evaluation
from tianshou_ext.plan.plan import Plan
from tianshou_ext.plan.run import OffPolicyRun, RunSettings, whole_rounds
from tianshou_ext.prepare.description import Description
from tianshou_ext.prepare.speed import with_compiling_settled, with_workers_settled
from tianshou_ext.settings.declared import Values
from tianshou_ext.store.folder import write_description
from tianshou_ext.training.build.setup import Setup, build

_TRIAL_ROWS = 128
_TRIAL_UPDATES = 4
_TRIAL_SHARE = 0.01
_USUAL_LENGTH = 200
_FEWEST_STEPS = 20
_EVALUATIONS_SHARE = 0.08
_ONE_EVALUATION_SHARE = 0.03
_STEERING_SHARE = 0.25
"""Of the time, for evaluations that the prices of limits or the weight of imitation follow."""
_VERDICT_EPISODES = 60
_VERDICT_SHARE = 0.15
_LEAST_VERDICT_SHARE = 0.05
"""Of all its players, where the answer is plain at the first look. The most and the least of the time that it gets."""
_BUILD_SECONDS = 40
_COMPILED_GAIN = 1.5
_SHORTEST_WINDOW = 0.5
_NEAR_ENOUGH = 0.01
_UNWATCHED: Values = {"eval_every": 0, "patience": None, "stop_at": None}


class _Reading(NamedTuple):
    time: float
    step: int
    env_seconds: float
    compiled: int


@dataclass
class Budget:
    seconds: float
    ends: float
    """On the clock of `time.monotonic`."""
    playing: float = 0.0
    """The seconds of one step of an evaluation."""
    length: float = _USUAL_LENGTH
    """Of an episode."""
    rounds: int = 1
    """Of `eval_episodes` in an evaluation. Limits add some."""
    _window: _Reading | None = None
    """Since when the speed is being measured."""

    def steps_left(self, run: RunSettings, training: float, delay: float = 0.0) -> float:
        """Those that leave time for the evaluations and the verdict, if each takes `training` seconds."""
        evaluation = self.rounds * run.eval_episodes * self.length * self.playing if run.eval_every else 0.0
        judging = _VERDICT_EPISODES * self.length * self.playing if run.gives_verdict else 0.0
        judging = judging if run.verdict_episodes else min(judging, _VERDICT_SHARE * self.seconds)
        left = self.ends - time.monotonic() - delay - evaluation - judging
        return max(left, 0) / (training + evaluation / (run.eval_every or 1))

    def verdict_deadline(self) -> float:
        return max(self.ends, time.monotonic() + _LEAST_VERDICT_SHARE * self.seconds)

    def evaluated(self, rounds: Sequence[Evaluation], seconds: float) -> None:
        lengths = np.concatenate([result.lengths for result in rounds])
        self.playing = seconds / lengths.sum()
        self.length = float(lengths.mean())
        self.rounds = len(rounds)
        if self._window:
            self._window = self._window._replace(time=self._window.time + seconds)

    def correct(self, setup: Setup, folder: Path) -> None:
        """Call after a collection. The new total is on disk before it has any effect, so a resume follows it."""
        run = setup.plan.run
        algorithm = setup.algorithm
        step = setup.collector.collect_step
        now = time.monotonic()
        compiled = len(algorithm.runner.prepared) + len(algorithm.policy.runner.prepared)
        first = self._window
        reading = _Reading(now, step, setup.collector.env_seconds, compiled)
        if first is None or first.compiled != compiled or not algorithm.progress["updates"]:
            self._window = reading if algorithm.progress["updates"] else None
            return
        training = (now - first.time) / max(step - first.step, 1)
        wait = max(_SHORTEST_WINDOW, min(self.seconds / 10, (self.ends - now) / 3, (run.steps - step) * training / 2))
        if now - first.time < wait or step >= run.steps:
            return
        self._window = reading
        self.playing = max(self.playing, (reading.env_seconds - first.env_seconds) / max(step - first.step, 1))
        total = step + whole_rounds(max(1, int(self.steps_left(run, training))), run.num_envs)
        if abs(total - run.steps) * training > _NEAR_ENOUGH * self.seconds:
            run.replan(step, total)
            write_description(folder, setup.plan)


def within_time(plan: Plan, began: float) -> tuple[Plan, Description, Budget]:
    """The plan with its steps settled, and with no `max_seconds`, so that its config.toml repeats it.

    It has been probed.
    """
    seconds = plan.seconds
    plan = with_workers_settled(plan)
    assert plan.probe is not None
    budget = Budget(seconds, began + seconds, rounds=2 if plan.run.limits else 1)
    cost = plan.probe.step_seconds
    cores = 1 if plan.run.vector_env == "inline" else min(plan.run.num_envs, usable_cores())
    most = max(_FEWEST_STEPS, int(seconds * cores / max(cost, 1e-5)))
    plan = replace(
        plan.setting(steps=most, max_seconds=None).recording(replanned=None, copy_cut_at=None), budgeted=True
    )
    with contextlib.ExitStack() as stack:
        unbuilt = with_compiling_settled(plan).recording(compile_after=None)
        setup = build(unbuilt.setting(vector_env="inline", eval_envs=0, **_UNWATCHED), stack)
        collecting, updating = _trial(setup, seconds * _TRIAL_SHARE)
    env = setup.env
    acting = max(collecting - cost, 0)
    budget.playing = (cost + acting) * (max(setup.plan.run.num_envs / plan.run.eval_episodes, 1) if env.batched else 1)
    budget.length = min(env.task.known_limit or _USUAL_LENGTH, plan.run.eval_max_steps)
    steps = most
    for _ in range(8):  # The recipe's updates per step depend on the steps, and the steps on them.
        run = with_compiling_settled(plan.setting(steps=steps).fitted(env.task, num_envs=setup.plan.run.num_envs)).run
        ours = (acting + updating * run.total_updates / run.steps) / (_COMPILED_GAIN if run.builds else 1)
        evaluating = _evaluations(run, budget, training := cost / cores + ours, plan.given)
        building = min(_BUILD_SECONDS, seconds / 2) if run.builds else 0.0
        fitting = budget.steps_left(replace(run, **evaluating), training, building)
        steps = max(_FEWEST_STEPS, int(math.sqrt(steps * fitting)), min(most, 2 * plan.given.get("warmup_steps", 0)))
    plan = plan.setting(steps=whole_rounds(steps, run.num_envs), **evaluating)
    return plan.remarking(f"About {float(f'{steps:.2g}'):,.0f} steps fit in {seconds:g} s."), env, budget


def _trial(setup: Setup, seconds: float) -> tuple[float, float]:
    """The seconds of collecting one step, and of one gradient step."""
    run = setup.plan.run
    algorithm = setup.algorithm
    collector = setup.collector
    algorithm.gradient_steps = _TRIAL_UPDATES
    passes = () if isinstance(run, OffPolicyRun) else (_TRIAL_UPDATES,)
    with policy_within_training_step(algorithm.policy):
        took = [collector.collect(n_step=run.num_envs).collect_time]
        while collector.collect_step < min(_TRIAL_ROWS, run.batch_size) and sum(took) < seconds:
            took.append(collector.collect(n_step=run.num_envs).collect_time)
        batches = math.ceil(len(collector.buffer) / run.batch_size) if passes else 1
        updates = [cast(Any, algorithm).update(collector.buffer, run.batch_size, *passes).train_time for _ in range(2)]
    count_extra_steps(collector.collect_step)
    return statistics.median_low(took) / run.num_envs, min(updates) / _TRIAL_UPDATES / batches


def _evaluations(run: RunSettings, budget: Budget, training: float, given: Values) -> Values:
    """Few enough to take a small share of the time. Prices and imitation follow them, so they get a larger one."""
    episode = budget.rounds * budget.length * budget.playing
    share = _STEERING_SHARE if run.limits or run.imitates else _EVALUATIONS_SHARE
    affordable = max(1, int(_ONE_EVALUATION_SHARE * budget.seconds / episode))
    episodes = given.get("eval_episodes", min(run.eval_episodes, affordable))
    every = max(run.eval_every, int(episodes * episode / share / training))
    return {"eval_episodes": episodes} | ({} if "eval_every" in given else {"eval_every": every})
