"""The start of a run from a rule or from demonstrations: copy their actions, then let the critic catch up."""

import math
import warnings
from typing import cast

from tianshou.data import ReplayBuffer
from tianshou.utils.torch_utils import policy_within_training_step

from tianshou_ext.algorithms.base.cloning import BehaviourCloning, Likeness
from tianshou_ext.algorithms.base.expert_actions import expert_rows
from tianshou_ext.algorithms.ppo.policy import PPOPolicy
from tianshou_ext.engine.global_rng import global_rng_state, restore_global_rng
from tianshou_ext.engine.seeding import generator_state, restore_generator
from tianshou_ext.logs.learnt import LearntEnv
from tianshou_ext.plan.run import OffPolicyRun, whole_rounds
from tianshou_ext.replay.buffers import RowWriter
from tianshou_ext.replay.rows import Rows
from tianshou_ext.store.folder import write_description
from tianshou_ext.training.build.setup import Setup
from tianshou_ext.training.build.storage import make_cloning_buffer
from tianshou_ext.training.imitation.demonstrations import add_episodes, read_episodes
from tianshou_ext.training.imitation.expert import Expert
from tianshou_ext.training.periodic.jobs import Jobs
from tianshou_ext.training.periodic.messages import say
from tianshou_ext.training.periodic.run_state import CopyingState

_ROUNDS = 4
"""The rule plays the first. In the others the copy plays, and the rule labels its states (DAgger, Ross et al. 2011)."""
_LAST_EFFORT = 3
_UNCORRECTED_EFFORT = 12
"""For a copy that no real env will correct. Its small errors lead to states where the logs say nothing, and grow."""
_UNEXPLAINED = 0.4
_FEWEST_TO_TELL = 200
_ON_POLICY_UPDATES = 0.1
"""The critic's gradient steps for each row."""


class Copying:
    """While a rule is being copied, `RunState.copying` says how far that has come, and checkpoints keep its rows."""

    def __init__(self, setup: Setup, cloning_buffer: ReplayBuffer | None = None) -> None:
        """`cloning_buffer` are the rows so far, from a checkpoint. An off-policy run keeps them in its own buffer."""
        self.setup = setup
        self.run = setup.plan.run
        self.algorithm = setup.algorithm
        self.replays = isinstance(self.run, OffPolicyRun)
        self.imitation = BehaviourCloning(setup.algorithm)
        if self.replays:
            cloning_buffer = setup.collector.buffer
        self.buffer = make_cloning_buffer(setup.plan, setup.env) if cloning_buffer is None else cloning_buffer
        self.expert = None if self.run.rule is None else Expert(setup)

    def take_in_logs(self) -> None:
        run = self.run
        policy = self.algorithm.policy
        if run.demonstrations is not None:
            add_episodes(read_episodes(run, self.setup.env, policy), policy, cast(RowWriter, self.buffer))
        if run.imitates:
            self.algorithm.progress["expert_is_noisy"] = run.demonstrations is not None

    def learn(self, jobs: Jobs) -> None:
        """Raises `Stop` after a signal, and goes on from there when the run resumes."""
        run = self.run
        algorithm = self.algorithm
        imitation = self.imitation
        jobs.saver.cloning_buffer = None if self.replays else self.buffer
        if self.expert is not None:
            self._copy_rule(self.expert, jobs)
        elif run.earlier_run and self.replays and run.steps:  # Its networks know more than a copy would.
            imitation.measure(Rows(self.buffer))
            jobs.keep_copy()
            return
        else:
            if not run.earlier_run:
                imitation.warp(Rows(self.buffer))
            is_corrected = run.steps and not isinstance(self.setup.plan.env, LearntEnv)
            imitation.fit(rows := Rows(self.buffer), _LAST_EFFORT if is_corrected else _UNCORRECTED_EFFORT)
            say(run.progress, f"Copied the demonstrations: {_in_words(imitation.likeness(rows, expert_rows(rows)))}.")
        algorithm.protect_clone((run.total_at(jobs.step) - jobs.step) / run.collect_steps if run.steps else math.inf)
        if jobs.step < run.training_steps and self._cut_at(jobs) == math.inf:
            rows_worth = min(len(self.buffer), max(run.steps_to_copy, run.total_at(0) // 10))
            updates = int(rows_worth * getattr(run, "updates_per_step", _ON_POLICY_UPDATES))
            algorithm.imitation = run.imitation_at(0)
            with policy_within_training_step(algorithm.policy):
                algorithm.pretrain_critic(self.buffer, run.batch_size, updates)
        jobs.keep_copy()
        jobs.saver.cloning_buffer = None

    def _cut_at(self, jobs: Jobs) -> float:
        """Once the time is up, copying ends after one more step. That is recorded, so that config.toml repeats it."""
        if self.run.record.copy_cut_at is None and jobs.seconds_left <= 0:
            self.run.cut_copy(jobs.step + 1)
            write_description(jobs.saver.folder, self.setup.plan)
        return self.run.record.copy_cut_at or math.inf

    def _copy_rule(self, expert: Expert, jobs: Jobs) -> None:
        run = self.run
        collector = self.setup.collector
        policy = self.algorithm.policy
        say(run.progress, f"Copying the rule, in the first {run.steps_to_copy:,} steps.")
        if (state := jobs.state.copying) is None:
            state = jobs.state.copying = CopyingState()
        elif jobs.step:
            generators = global_rng_state()
            collector.replay(expert.recall)
            restore_global_rng(generators)
            restore_generator(expert.rng, state.rng)
        if isinstance(policy, PPOPolicy):
            policy.priming = True
        each = -(-run.steps_to_copy // _ROUNDS)
        last = False
        while not last:
            expert.acts = not state.fits
            if not state.round_ends:
                state.round_ends = jobs.step + whole_rounds(min(each, run.steps_to_copy - jobs.step), run.num_envs)
                state.newest_before = cast(RowWriter, self.buffer).clock
            self._play_round(expert, jobs, state)
            rows = Rows(self.buffer)
            last = jobs.step >= min(run.steps_to_copy, self._cut_at(jobs))
            if expert.acts and self.imitation.warp(rows):
                collector.reset_env()  # A resume could not replay actions that were taken in the other scale.
            if last and not expert.acts and len(unseen := rows.new_rows(state.newest_before)[0]):
                self._tell_likeness(self.imitation.likeness(rows, unseen), len(unseen))
            self.imitation.fit(rows, _LAST_EFFORT if last else 1)
            state.fits += 1
            state.round_ends = 0
        self.algorithm.count_env_steps(jobs.step)
        jobs.state.copying = None

    def _play_round(self, expert: Expert, jobs: Jobs, state: CopyingState) -> None:
        collector = self.setup.collector
        own = self.setup.collector.buffer
        while jobs.step < min(state.round_ends, self._cut_at(jobs)):
            collector.buffer = self.buffer
            collector.steer = expert
            with policy_within_training_step(self.algorithm.policy):
                stats = collector.collect(n_step=self.run.num_envs)
            collector.buffer = own
            collector.steer = None
            state.rng = generator_state(expert.rng)
            jobs.collected(stats)
            jobs.run_due_while_copying()

    def _tell_likeness(self, likeness: Likeness, rows: int) -> None:
        say(self.run.progress, f"Copied the rule. In states that it had not seen, {_in_words(likeness)}.")
        if likeness.unexplained > _UNEXPLAINED and rows >= _FEWEST_TO_TELL:
            has_memory = self.algorithm.policy.memory_sizes()
            remedy = "" if has_memory else ", or use recurrent-ppo or rnn-sac if that is the episode's past"
            warnings.warn(
                "The rule seems to use something that is not in the observation, such as info, its own state or "
                f"chance: {_in_words(likeness)}. Add what it uses to the observation{remedy}. "
                "If it uses nothing else, raise copy_steps.",
                stacklevel=2,
            )


def _in_words(likeness: Likeness) -> str:
    parts = (
        [] if likeness.agreement is None else [f"the copy makes the same choice {likeness.agreement:.0%} of the time"]
    )
    parts += [] if likeness.error is None else [f"the copy's values are off by {likeness.error:.0%} of their spread"]
    return ", and ".join(parts)
