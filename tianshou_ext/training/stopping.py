"""The rules that end a run before its last step."""

from tianshou_ext.plan.run import RunSettings
from tianshou_ext.tree import State


class StopRules:
    def __init__(self, run: RunSettings, marks: State) -> None:
        self.run, self.marks = run, marks

    def note_score(self, score: float, has_learnt: bool) -> bool:
        """Says whether it is the best so far. Only an improvement restores the patience."""
        marks, best = self.marks, self.marks["best"]
        marks["stale"] = marks["stale"] + 1 if has_learnt and best is not None and score <= best else 0
        marks["best"] = score if best is None else max(best, score)
        return marks["best"] == score

    def reason(self, score: float | None, seconds: float) -> str:
        """Why to stop now, or nothing. `score` is None between evaluations."""
        run = self.run
        if score is not None and run.stop_at is not None and score >= run.stop_at:
            return f"the score {score:.6g} reached stop_at={run.stop_at:g}"
        if score is not None and run.patience and self.marks["stale"] >= run.patience:
            return f"patience={run.patience} evaluations brought no new best score"
        if run.max_seconds and seconds - self.marks["allowance_from"] >= run.max_seconds:
            return f"max_seconds={run.max_seconds:g} had passed"
        return ""
