"""What a run does now and then between two collections: evaluating, writing a row, saving and stopping."""

import functools
import math
import time

from tianshou.utils.torch_utils import policy_within_training_step

from tianshou_ext.engine.purity import outline
from tianshou_ext.inference.evaluation import excess_of, score_of, scores_of
from tianshou_ext.training import holding
from tianshou_ext.training.budget import Budget
from tianshou_ext.training.callbacks import Progress, Watchers
from tianshou_ext.training.copying import Lessons
from tianshou_ext.training.pricing import Pricing
from tianshou_ext.training.saving import Saver
from tianshou_ext.training.scoring import lead_over_best, play
from tianshou_ext.training.stopping import StopRules
from tianshou_ext.training.tally import Tally
from tianshou_ext.tree import Info

_SAVE_SECONDS, _WORK_PER_SAVE = 300, 20
"""However far the next checkpoint is in steps, one comes this often, unless saving would take over 5% of the time."""


class Stop(Exception):
    """Leaves the trainer between two collections, where the run's state is whole."""


class Jobs:
    def __init__(self, saver: Saver, watchers: Watchers, signals: list[int], budget: Budget | None = None) -> None:
        self.budget = budget
        self.saver, self.setup, self.run, self.marks = saver, saver.setup, saver.run, saver.marks
        (self._callbacks, logger), self._signals = watchers, signals
        self._started, self._rules = time.monotonic() - self.marks["seconds"], StopRules(self.run, self.marks)
        self._saved_at, self._saving_took = self.seconds, 0.0
        self.tally = Tally(self.setup, saver.folder, self.marks, saver.log_state, logger)
        self.pricing = Pricing(self.setup, self.marks)

    @property
    def step(self) -> int:
        return self.setup.collector.collect_step

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    def keep_copy(self, lessons: Lessons) -> None:
        """The policy has just been copied from a rule or from demonstrations. It is evaluated before it learns."""
        self.marks.update(eval=-1, log=-1)
        for stats in lessons.collected:
            self.tally.note_episodes(stats)
        self.saver.save_copy(lessons.buffer)

    def episode_ended(self, info: Info) -> None:
        self.tally.episode_ended(info)
        self.pricing.episode_ended(info)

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
        if self.step >= self.run.steps:
            raise Stop
        if reason:
            self.marks["stopped"] = f"Stopped at step {self.step}, as {reason}."
            raise Stop
        if self._due("checkpoint", self.run.checkpoint_every) or self._due_by_the_clock():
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
        run, marks = self.run, self.marks
        evaluation = self._evaluate() if self._due("eval", run.eval_every) else {}
        reason = self._rules.reason(evaluation.get("eval/score"), self.seconds)
        if reason and run.eval_every and marks["eval"] < self.step:
            evaluation = self._evaluate()
        if evaluation or (reason and marks["log"] < self.step) or self._due("log", run.log_every):
            reason = self._write_row(evaluation) or reason
        return reason

    def save(self, last: bool = False) -> None:
        started = self.seconds
        self.saver.save(self.tally.log.state(), started, last)
        self._saved_at, self._saving_took = self.seconds, self.seconds - started

    def _due(self, job: str, every: int) -> bool:
        last = self.marks[job]
        return every > 0 and last < self.step and (self.step // every > last // every or self.step >= self.run.steps)

    def _stop_if_signalled(self) -> None:
        if self._signals:
            raise Stop

    def _evaluate(self) -> dict[str, float]:
        algorithm = self.setup.algorithm
        episodes = functools.partial(play, self.setup, algorithm.policy, self.marks, self._stop_if_signalled)
        started, result = self.seconds, episodes()
        score, lead = score_of(result, self.setup.plan), lead_over_best(self.setup, self.marks, self._stop_if_signalled)
        if self.budget:
            self.budget.evaluated(result, self.seconds - started)
        if self.run.imitation_at(0) and not self.run.limits:  # A limit may call for a lower score than the copy's.
            holding.note_scores(self.marks, scores_of(result, self.setup.plan), is_copy=self.marks["eval"] < 0)
        excess, self.marks["eval"] = excess_of(self.run.limits, result, *self.pricing.check(episodes)), self.step
        if self._rules.note_score(score, excess, bool(algorithm.progress["updates"]), lead):
            self.saver.save_best(score, excess)
        return self.tally.evaluated(result, score) | ({} if lead is None else {"eval/lead_over_best": lead})

    def _write_row(self, evaluation: dict[str, float]) -> str:
        """Gives a reason to stop if a callback asks for that."""
        row = self.tally.write_row(self.step, evaluation | self.pricing.row() | {"seconds": self.seconds})
        algorithm = self.setup.algorithm
        progress = Progress(self.step, row, algorithm, self.setup.envs)
        with policy_within_training_step(algorithm.policy, False):
            for callback in self._callbacks:
                before = outline(algorithm)
                callback(progress)
                for runner in (algorithm.runner, algorithm.policy.runner) if outline(algorithm) != before else ():
                    runner.stay_eager("a callback changes the algorithm in a way that a recorded step would miss")
        return "a callback asked for it" if progress.stopping else ""
