"""What a run does now and then between two collections: evaluating, writing a row, saving and stopping."""

import time

from tianshou.utils.torch_utils import policy_within_training_step

from tianshou_ext.inference.evaluation import score_of
from tianshou_ext.training.callbacks import Progress, Watchers
from tianshou_ext.training.saving import Saver
from tianshou_ext.training.scoring import play
from tianshou_ext.training.stopping import StopRules
from tianshou_ext.training.tally import Tally


class Stop(Exception):
    """Leaves the trainer between two collections, where the run's state is whole."""


class Jobs:
    def __init__(self, saver: Saver, watchers: Watchers, signals: list[int]) -> None:
        self.saver, self.setup, self.run, self.marks = saver, saver.setup, saver.run, saver.marks
        (self._callbacks, logger), self._signals = watchers, signals
        self._started, self._rules = time.monotonic() - self.marks["seconds"], StopRules(self.run, self.marks)
        self.tally = Tally(self.setup, saver.folder, self.marks, saver.log_state, logger)

    @property
    def step(self) -> int:
        return self.setup.collector.collect_step

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    def run_due(self) -> None:
        """Raises `Stop` if the run is to end here."""
        self._stop_if_signalled()
        run, marks = self.run, self.marks
        evaluation = self._evaluate() if self._due("eval", run.eval_every) else {}
        reason = self._rules.reason(evaluation.get("eval/score"), self.seconds)
        if reason and run.eval_every and marks["eval"] < self.step:
            evaluation = self._evaluate()
        if evaluation or (reason and marks["log"] < self.step) or self._due("log", run.log_every):
            reason = self._write_row(evaluation) or reason
        if self.step >= run.steps:
            raise Stop
        if reason:
            marks["stopped"] = f"Stopped at step {self.step}, as {reason}."
            raise Stop
        if self._due("checkpoint", run.checkpoint_every):
            self.save()

    def save(self) -> None:
        self.saver.save(self.tally.log.state(), self.seconds)

    def _due(self, job: str, every: int) -> bool:
        last = self.marks[job]
        return every > 0 and last < self.step and (self.step // every > last // every or self.step >= self.run.steps)

    def _stop_if_signalled(self) -> None:
        if self._signals:
            raise Stop

    def _evaluate(self) -> dict[str, float]:
        algorithm = self.setup.algorithm
        result = play(self.setup, algorithm.policy, self.marks, self._stop_if_signalled)
        score, self.marks["eval"] = score_of(result, self.setup.plan), self.step
        if self._rules.note_score(score, has_learnt=bool(algorithm.progress["updates"])):
            self.saver.save_best(score)
        return self.tally.evaluated(result, score)

    def _write_row(self, evaluation: dict[str, float]) -> str:
        """Gives a reason to stop if a callback asks for that."""
        row, algorithm = self.tally.write_row(self.step, evaluation | {"seconds": self.seconds}), self.setup.algorithm
        progress = Progress(self.step, row, algorithm, self.setup.envs)
        try:
            with policy_within_training_step(algorithm.policy, False):
                for callback in self._callbacks:
                    callback(progress)
        except Exception:
            self.save()
            raise
        return "a callback asked for it" if progress.stopping else ""
