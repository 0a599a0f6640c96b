"""What a run does now and then between two collections: evaluating, writing a row, saving and stopping."""

import functools
import math
import time

from tianshou.data import CollectStats
from tianshou.utils.torch_utils import policy_within_training_step

from tianshou_ext.collect.cutoff import Cutoff, shortest_cut
from tianshou_ext.engine.compiling.purity import outline
from tianshou_ext.envs.copies import extra_steps
from tianshou_ext.inference.evaluation import excess_of, score_of, scores_of
from tianshou_ext.spaces.infos import Infos
from tianshou_ext.training.periodic import imitation_floor
from tianshou_ext.training.periodic.budget import Budget
from tianshou_ext.training.periodic.callbacks import Progress, Watchers
from tianshou_ext.training.periodic.lagrangian import Lagrangian
from tianshou_ext.training.periodic.messages import say
from tianshou_ext.training.periodic.saving import Saver
from tianshou_ext.training.periodic.scoring import lead_over_best, play
from tianshou_ext.training.periodic.stopping import StopRules
from tianshou_ext.training.periodic.tally import Tally

_SAVE_SECONDS = 300
_WORK_PER_SAVE = 20
"""However far the next checkpoint is in steps, one comes this often, unless saving would take over 5% of the time."""
_ROUND_SHARE = 0.02
_GRACE_SHARE = 0.1
_LEAST_GRACE = 2.0
"""Of a run's time: what a round of endless episodes may take, and how long after it an evaluation is given up."""


class _OutOfTime(Exception):
    pass


class _OutOfSteps(Exception):
    pass


class Stop(Exception):
    """Leaves the trainer between two collections, where the run's state is whole."""


class Jobs:
    def __init__(self, saver: Saver, watchers: Watchers, signals: list[int], budget: Budget | None = None) -> None:
        saver.run.note_extra_steps(extra_steps())
        self.budget = budget
        self.saver = saver
        self.setup = saver.setup
        self.run = saver.run
        self.state = saver.state
        (self._callbacks, logger) = watchers
        self._signals = signals
        self._started = time.monotonic() - self.state.seconds
        self._rules = StopRules(self.run, self.state)
        self._saved_at = self.seconds
        self._saving_took = 0.0
        self.tally = Tally(self.setup, saver.folder, self.state, saver.log_state, logger)
        self.lagrangian = Lagrangian(self.setup, self.state)
        self._time = budget.seconds if budget else self.run.max_seconds or math.inf
        self._cutoff = Cutoff(self.run.eval_max_steps, seconds=max(_ROUND_SHARE * self._time, 0.1))
        probed = self.setup.plan.probe.episodes if self.setup.plan.probe else []
        self._longest_ended = max((episode.length for episode in probed if not episode.cut), default=0)
        self._gave_up = False

    @property
    def step(self) -> int:
        return self.setup.collector.collect_step

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    @property
    def seconds_left(self) -> float:
        if self.budget:
            return self.budget.ends - time.monotonic()
        return self._time - (self.seconds - self.state.clock_start)

    def collected(self, stats: CollectStats) -> None:
        self._longest_ended = max([self._longest_ended, *stats.lens.tolist()])
        self.tally.collected(stats)

    def keep_copy(self) -> None:
        """The policy has just been copied from a rule or from demonstrations. It is evaluated before it learns."""
        self.state.evaluated_at = -1
        self.state.logged_at = -1
        self.saver.save_copy()

    def episodes_ended(self, infos: Infos) -> None:
        self.tally.episodes_ended(infos)
        self.lagrangian.episodes_ended(infos)

    def run_due(self) -> None:
        """Raises `Stop` if the run is to end here."""
        self._stop_if_signalled()
        try:
            reason = self._report()
        except Stop:
            raise
        except BaseException:  # Training is whole here, whatever an evaluation, a logger or a callback did.
            if not self._signals:
                self.save()
            raise
        if self.step >= self.run.training_steps:
            raise Stop
        if reason:
            self.state.stop_reason = f"Stopped at step {self.step}, as {reason}."
            raise Stop
        self._save_if_due()

    def run_due_while_copying(self) -> None:
        """Raises `Stop` after a signal."""
        self._stop_if_signalled()
        self._save_if_due()

    def _save_if_due(self) -> None:
        if self._due(self.state.saved_at, self.run.checkpoint_every) or self._due_by_the_clock():
            self.save()

    def _due_by_the_clock(self) -> bool:
        """Where the steps between checkpoints take too long, a young run saves whenever its age has doubled."""
        longest = min(_SAVE_SECONDS, (self.run.max_seconds or math.inf) / 10)
        if self.run.checkpoint_every * self.seconds <= longest * self.step:
            return False
        wait = max(min(longest, max(1, self._saved_at)), _WORK_PER_SAVE * self._saving_took)
        return self.seconds > self._saved_at + wait

    def _report(self) -> str:
        """Gives the reason to stop, if there is one."""
        run = self.run
        state = self.state
        evaluation = self._evaluate() if self._due(state.evaluated_at, run.eval_every) else {}
        reason = self._rules.reason(evaluation.get("eval/score"), self.seconds)
        reason = reason or (f"max_seconds={self._time:g} had passed" if self._gave_up else "")
        if reason and run.eval_every and state.evaluated_at < self.step:
            evaluation = self._evaluate()
        if evaluation or (reason and state.logged_at < self.step) or self._due(state.logged_at, run.log_every):
            reason = self._write_row(evaluation) or reason
        return reason

    def save(self, last: bool = False) -> None:
        started = self.seconds
        self.saver.save(self.tally.log.state(), started, last)
        self._saved_at = self.seconds
        self._saving_took = self.seconds - started

    def _due(self, last: int, every: int) -> bool:
        """Whether a job that last ran at that step is due."""
        return (
            every > 0
            and last < self.step
            and (self.step // every > last // every or self.step >= self.run.training_steps)
        )

    def _stop_if_signalled(self) -> None:
        if self._signals:
            raise Stop

    def _between_steps(self) -> None:
        self._stop_if_signalled()
        if self.seconds_left < -max(_GRACE_SHARE * self._time, _LEAST_GRACE):
            raise _OutOfTime
        self._afford(1)

    def _afford(self, steps: int) -> None:
        """In a live run, an evaluation takes its steps from the training that is left."""
        self.run.note_extra_steps(extra_steps())
        if self.run.is_live and self.step + steps > self.run.training_steps:
            raise _OutOfSteps

    def _evaluate(self) -> dict[str, float]:
        """Its cells of the next row, or none if it was given up."""
        length = self._cutoff.length
        if length == self.run.eval_max_steps:
            self._cutoff.shortest = shortest_cut(self.setup.env.task.known_limit, self._longest_ended)
        try:
            self._afford(self.run.eval_episodes * (self.setup.env.task.known_limit or self._longest_ended or 1))
            return self._evaluation()
        except _OutOfSteps:
            self.state.evaluated_at = self.step
            return {}
        except _OutOfTime:
            self.state.evaluated_at = self.step
            self._gave_up = True
            return {}
        finally:
            self.run.note_extra_steps(extra_steps())
            if self._cutoff.length < length:
                say(
                    self.run.progress,
                    f"\nEpisodes may never end, so evaluations cut them at step {self._cutoff.length:,}.",
                )

    def _evaluation(self) -> dict[str, float]:
        algorithm = self.setup.algorithm
        on_step = self._between_steps
        episodes = functools.partial(play, self.setup, algorithm.policy, self.state, on_step, cut=self._cutoff)
        started = self.seconds
        result = episodes()
        score = score_of(result, self.setup.plan)
        lead = lead_over_best(self.setup, self.state, on_step)
        checks = self.lagrangian.check(episodes)
        if self.budget:
            self.budget.evaluated([result, *checks], self.seconds - started)
        if self.run.imitation_at(0) and not self.run.limits:  # A limit may call for a lower score than the copy's.
            imitation_floor.note_scores(
                self.state, scores_of(result, self.setup.plan), is_copy=self.state.evaluated_at < 0
            )
        excess = excess_of(self.run.limits, result, *checks)
        self.state.evaluated_at = self.step
        if self._rules.note_score(score, excess, bool(algorithm.progress["updates"]), lead):
            self.saver.save_best(score, excess)
        return self.tally.evaluated(result, score) | ({} if lead is None else {"eval/lead_over_best": lead})

    def _write_row(self, evaluation: dict[str, float]) -> str:
        """Gives a reason to stop if a callback asks for that."""
        row = self.tally.write_row(self.step, evaluation | self.lagrangian.row() | {"seconds": self.seconds})
        algorithm = self.setup.algorithm
        progress = Progress(self.step, row, algorithm, self.setup.envs)
        with policy_within_training_step(algorithm.policy, False):
            for callback in self._callbacks:
                before = outline(algorithm)
                callback(progress)
                if outline(algorithm) != before:
                    for runner in (algorithm.runner, algorithm.policy.runner):
                        runner.stay_eager("a callback changes the algorithm in a way that a recorded step would miss")
        return "a callback asked for it" if progress.stopping else ""
