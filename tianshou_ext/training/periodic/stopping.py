"""The rules that end a run before its last step."""

from tianshou_ext.plan.run import RunSettings
from tianshou_ext.training.periodic.run_state import RunState


def standing(score: float, excess: float) -> tuple[float, float]:
    """Greater for the better policy: the one that is closer to the limits, or else the one with the higher score."""
    return -excess, score


class StopRules:
    def __init__(self, run: RunSettings, state: RunState) -> None:
        self.run = run
        self.state = state

    def note_score(self, score: float, excess: float, has_learnt: bool, lead: float | None = None) -> bool:
        """Says whether it is the best so far, by its `lead` in a duel if any. Only a gain restores the patience."""
        state = self.state
        now = standing(score, excess)
        best = None if state.best_score is None else standing(state.best_score, state.best_excess)
        if lead is not None:
            now = standing(lead, 0)
            best = standing(0, 0)
        state.stale_evaluations = state.stale_evaluations + 1 if has_learnt and best is not None and now <= best else 0
        state.excess = excess
        if is_best := best is None or now >= best:
            state.best_score = score
            state.best_excess = excess
        return is_best

    def reason(self, score: float | None, seconds: float) -> str:
        """Why to stop now, or nothing. `score` is None between evaluations."""
        run = self.run
        if score is not None and run.stop_at is not None and score >= run.stop_at and not self.state.excess:
            return f"the score {score:.6g} reached stop_at={run.stop_at:g}"
        if score is not None and run.patience and self.state.stale_evaluations >= run.patience:
            return f"patience={run.patience} evaluations brought no new best score"
        if run.max_seconds and seconds - self.state.clock_start >= run.max_seconds:
            return f"max_seconds={run.max_seconds:g} had passed"
        return ""
