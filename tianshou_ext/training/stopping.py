"""The rules that end a run before its last step."""

from tianshou_ext.plan.run import RunSettings
from tianshou_ext.tree import State


def standing(score: float, excess: float) -> tuple[float, float]:
    """Greater for the better policy: the one that is closer to the limits, or else the one with the higher score."""
    return -excess, score


class StopRules:
    def __init__(self, run: RunSettings, marks: State) -> None:
        self.run, self.marks = run, marks

    def note_score(self, score: float, excess: float, has_learnt: bool, lead: float | None = None) -> bool:
        """Says whether it is the best so far, by its `lead` in a duel if any. Only a gain restores the patience."""
        marks, now = self.marks, standing(score, excess)
        best = None if marks["best"] is None else standing(marks["best"], marks["best_excess"])
        if lead is not None:
            now, best = standing(lead, 0), standing(0, 0)
        marks["stale"] = marks["stale"] + 1 if has_learnt and best is not None and now <= best else 0
        marks["excess"] = excess
        if is_best := best is None or now >= best:
            marks.update(best=score, best_excess=excess)
        return is_best

    def reason(self, score: float | None, seconds: float) -> str:
        """Why to stop now, or nothing. `score` is None between evaluations."""
        run = self.run
        if score is not None and run.stop_at is not None and score >= run.stop_at and not self.marks["excess"]:
            return f"the score {score:.6g} reached stop_at={run.stop_at:g}"
        if score is not None and run.patience and self.marks["stale"] >= run.patience:
            return f"patience={run.patience} evaluations brought no new best score"
        if run.max_seconds and seconds - self.marks["allowance_from"] >= run.max_seconds:
            return f"max_seconds={run.max_seconds:g} had passed"
        return ""
