"""One process's stretch of a run: the warm-up, then collections and updates in turn."""

import contextlib

import torch
from tianshou.data import CollectStats
from tianshou.utils.torch_utils import policy_within_training_step

from tianshou_ext.collect.ez_greedy import HOLD_CHANCE
from tianshou_ext.errors import TrainingError
from tianshou_ext.plan.run import OffPolicyRun, whole_rounds
from tianshou_ext.store.config_file import CONFIG
from tianshou_ext.training.build.setup import Setup
from tianshou_ext.training.build.warm_start import warm_start
from tianshou_ext.training.imitation.copying import Copying
from tianshou_ext.training.periodic.jobs import Jobs, Stop
from tianshou_ext.training.periodic.messages import say, slow_env_hint
from tianshou_ext.training.periodic.saving import Saver
from tianshou_ext.training.trainers import make_trainer

_WARMUP_CHUNK = 250
_HINT_SECONDS = 10


class Training:
    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.run = setup.plan.run
        self.algorithm = setup.algorithm
        self.collector = setup.collector
        # Read before a checkpoint replaces them.
        self._initial_rates = {optimizer: optimizer.get_lr() for optimizer in self.algorithm.optimizers()}
        self._copying: Copying | None = None
        self._saves_first = False

    @property
    def step(self) -> int:
        return self.collector.collect_step

    def prepare(self) -> None:
        """Take in what a new run starts from."""
        if self.run.earlier_run is not None:
            warm_start(self.algorithm, self.run.earlier_run, self.setup.env.seen)
        if self.run.rule is not None or self.run.demonstrations is not None:
            self._copying = Copying(self.setup)
            self._copying.take_in_logs()
        self._saves_first = self.run.start_from is not None or self.run.demonstrations is not None

    def go_on_from(self, saver: Saver) -> None:
        """With what a checkpoint has left to do of `prepare`."""
        if saver.state.copying is not None:
            self._copying = Copying(self.setup, saver.cloning_buffer)
            self._saves_first = True

    def train(self, jobs: Jobs) -> None:
        """Until the jobs stop it."""
        try:
            return self._train(jobs)
        except torch.OutOfMemoryError as error:
            cause = str(error).partition(". ")[2].partition(". ")[0]
        # Only now are the failed update's tensors free. A step changes its weights last, and the rows are on the host.
        for runner in (self.algorithm.runner, self.algorithm.policy.runner):
            runner.forget()
        saved = ""
        if self._copying is None:
            jobs.save()
            saved = " All that it has collected and learnt is saved."
        raise TrainingError(
            f"The GPU ran out of memory ({cause or 'no details'}).{saved} Free the GPU, lower batch_size in "
            f"{jobs.saver.folder / CONFIG}, or resume with device=cpu."
        )

    def _train(self, jobs: Jobs) -> None:
        with contextlib.suppress(Stop):
            if self._copying is not None and self.run.imitates:
                self._copying.learn(jobs)
            self._copying = None
            if self._saves_first:
                jobs.save()
            self._learn(jobs)

    def _learn(self, jobs: Jobs) -> None:
        self._jobs = jobs
        self.collector.on_end = jobs.episodes_ended
        self._unnoted = 0
        self._first = self.step
        self._runners = self.algorithm.runner, self.algorithm.policy.runner
        self._may_hint = True
        # After an edit of updates_per_step, nothing is owed for the steps before it.
        self._updates_ahead = self.algorithm.progress["updates"] - max(0, self.run.updates_by(self.step) or 0)
        trainer = make_trainer(
            self.algorithm, self.collector, self.run, self._before_collection, self._collected, jobs.tally.updated
        )
        self._warm_up()
        trainer.run(reset_collectors=False)

    def _warm_up(self) -> None:
        with policy_within_training_step(self.algorithm.policy):
            while self.step < min(self.run.random_steps, self.run.training_steps):
                self._run_jobs()
                count = min(_WARMUP_CHUNK, min(self.run.random_steps, self.run.training_steps) - self.step)
                self._collected(self.collector.collect(n_step=whole_rounds(count, self.run.num_envs), random=True))

    def _before_collection(self) -> int:
        self._run_jobs()
        run = self.run
        algorithm = self.algorithm
        count = self.run.next_collection(self.step)
        total = run.total_at(self.step)
        now = vars(algorithm)  # A module's own setattr is slow.
        if (due := run.updates_by(self.step + count)) is not None:
            now["gradient_steps"] = max(0, due + self._updates_ahead - algorithm.progress["updates"])
        if run.imitates:
            now["imitation"] = max(run.imitation_at(self.step), run.imitation_at(0) * self._jobs.state.imitation_floor)
        now["totals"] = run.planned_at(0), total
        if (novelty := algorithm.reward_pipeline.novelty) is not None:
            novelty.progress = self.step / total
            if algorithm.policy.learns_from_repeats:
                vars(algorithm.policy)["hold_chance"] = HOLD_CHANCE * min(novelty.strength, 1)
        for optimizer, rate in self._initial_rates.items():
            optimizer.set_lr(rate * (1 - self.step / total) if run.anneal_lr else rate)
        if not run.anneal_lr:  # Once is enough to replace a checkpoint's.
            self._initial_rates = {}
        self._share_generators(collecting=True)
        return count

    def _collected(self, stats: CollectStats) -> None:
        self._share_generators(collecting=False)
        if self._jobs.budget:
            self._jobs.budget.correct(self.setup, self._jobs.saver.folder)
        if self._may_hint and self.collector.env_seconds > _HINT_SECONDS:
            self._may_hint = False
            say(self.run.progress, slow_env_hint(self.setup.plan, self.collector.env_seconds, self.step - self._first))
        self._jobs.collected(stats)
        self._jobs.lagrangian.adapt()
        self._unnoted += stats.n_collected_steps
        if (on_policy := not isinstance(self.run, OffPolicyRun)) or 2 * self._unnoted > self.run.buffer_rows:
            self._jobs.saver.note_observations(all_new=on_policy or self._unnoted >= self.run.buffer_rows)
            self._unnoted = 0

    def _run_jobs(self) -> None:
        self.setup.generators.end_turn()
        self.setup.generators.take_turn()
        self._jobs.run_due()
        compile_after = self.run.record.compile_after
        for runner in self._runners:
            runner.defers = compile_after is None or self.step < compile_after

    def _share_generators(self, collecting: bool) -> None:
        """The user's code may draw from a global generator, so runs in parallel threads take turns at running it."""
        if self.setup.plan.references["encoder"] is None and not (collecting and self.run.vector_env == "inline"):
            self.setup.generators.end_turn()
