"""The start of a run from a rule or from demonstrations: copy their actions, then let the critic catch up."""

import dataclasses
import warnings
from typing import cast

import numpy as np
from tianshou.data import CollectStats, ReplayBuffer
from tianshou.utils.torch_utils import policy_within_training_step

from tianshou_ext.algorithms.base.advice import advised_rows
from tianshou_ext.algorithms.base.imitation import Imitation, Likeness
from tianshou_ext.algorithms.ppo.policy import PPOPolicy
from tianshou_ext.plan.run import OffPolicyRun, whole_rounds
from tianshou_ext.replay.buffers import RowWriter
from tianshou_ext.replay.rows import Rows
from tianshou_ext.training.demonstrations import add_episodes, read_episodes
from tianshou_ext.training.messages import say
from tianshou_ext.training.setup import Setup
from tianshou_ext.training.storage import lesson_buffer
from tianshou_ext.training.teacher import Teacher

_ROUNDS = 4
"""The rule plays the first. In the others the copy plays, and the rule advises it (DAgger, Ross et al. 2011)."""
_LAST_EFFORT = 3
_UNEXPLAINED, _FEWEST_TO_TELL = 0.4, 200
_ON_POLICY_UPDATES = 0.1
"""The critic's gradient steps for each row."""


@dataclasses.dataclass
class Lessons:
    buffer: ReplayBuffer
    collected: list[CollectStats]


def learn_first(setup: Setup) -> Lessons:
    """An off-policy run keeps the rows in its own buffer."""
    run, algorithm, collector = setup.plan.run, setup.algorithm, setup.collector
    logs = run.demonstrations
    episodes = [] if logs is None else read_episodes(logs, setup.env, algorithm.policy, run.limits)
    replays = isinstance(run, OffPolicyRun)
    lessons = Lessons(collector.buffer if replays else lesson_buffer(setup.plan, setup.env), [])
    if episodes:
        add_episodes(episodes, algorithm.policy, cast(RowWriter, lessons.buffer), run.imitates)
    if not run.imitates:
        return lessons
    imitation = Imitation(algorithm)
    algorithm.progress["advice_slips"] = bool(episodes)
    if run.rule is not None:
        _copy_rule(setup, imitation, lessons)
    elif run.earlier_run and replays and run.steps:  # Its networks know more than a copy would.
        imitation.measure(Rows(lessons.buffer))
        return lessons
    else:
        if not run.earlier_run:
            imitation.focus(Rows(lessons.buffer))
        imitation.fit(rows := Rows(lessons.buffer), _LAST_EFFORT)
        say(run.progress, f"Copied the demonstrations: {_in_words(imitation.likeness(rows, advised_rows(rows)))}.")
    if collector.collect_step < run.steps:
        rows_worth = min(len(lessons.buffer), max(run.steps_to_copy, run.total_at(0) // 10))
        algorithm.imitation = run.imitation_at(0)
        with policy_within_training_step(algorithm.policy):
            algorithm.catch_up_critic(
                lessons.buffer, run.batch_size, int(rows_worth * getattr(run, "updates_per_step", _ON_POLICY_UPDATES))
            )
    return lessons


def _copy_rule(setup: Setup, imitation: Imitation, lessons: Lessons) -> None:
    run, collector, policy, teacher = setup.plan.run, setup.collector, setup.algorithm.policy, Teacher(setup)
    say(run.progress, f"Copying the rule, in the first {run.steps_to_copy:,} steps.")
    own, collector.buffer, collector.steer = collector.buffer, lessons.buffer, teacher
    if isinstance(policy, PPOPolicy):
        policy.priming = True
    each, likeness = -(-run.steps_to_copy // _ROUNDS), None
    while (left := run.steps_to_copy - collector.collect_step) > 0:
        before = lessons.buffer.last_index.copy()
        with policy_within_training_step(policy):
            lessons.collected.append(collector.collect(n_step=whole_rounds(min(each, left), run.num_envs)))
        rows, last = Rows(lessons.buffer), collector.collect_step >= run.steps_to_copy
        if teacher.acts and imitation.focus(rows):
            collector.reset_env()  # A resume could not replay actions that were taken in the other scale.
        if last and not teacher.acts:
            likeness = imitation.likeness(rows, np.concatenate([index for _, index in rows.written_since(before)]))
        imitation.fit(rows, _LAST_EFFORT if last else 1)
        teacher.acts = False
    collector.buffer, collector.steer = own, None
    setup.algorithm.count_env_steps(collector.collect_step)
    if likeness is None:
        return
    say(run.progress, f"Copied the rule. In states that it had not seen, {_in_words(likeness)}.")
    if likeness.unexplained > _UNEXPLAINED and each >= _FEWEST_TO_TELL:
        remedy = "" if policy.memory_sizes() else ", or use recurrent-ppo or rnn-sac if that is the episode's past"
        warnings.warn(
            f"The rule seems to use something that is not in the observation, such as info, its own state or chance: "
            f"{_in_words(likeness)}. Add what it uses to the observation{remedy}. "
            "If it uses nothing else, raise copy_steps.",
            stacklevel=2,
        )


def _in_words(likeness: Likeness) -> str:
    parts = (
        [] if likeness.agreement is None else [f"the copy makes the same choice {likeness.agreement:.0%} of the time"]
    )
    parts += [] if likeness.error is None else [f"the copy's values are off by {likeness.error:.0%} of their spread"]
    return ", and ".join(parts)
