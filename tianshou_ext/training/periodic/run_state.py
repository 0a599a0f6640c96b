"""All that a run keeps track of beside its algorithm and its collector. A checkpoint holds it as plain data."""

from dataclasses import dataclass, field

import numpy as np

from tianshou_ext.inference.ranges import Ranges
from tianshou_ext.rewards.lagrange import LagrangeMultiplier
from tianshou_ext.tree import State


@dataclass
class LagrangianState:
    multipliers: list[LagrangeMultiplier] = field(default_factory=list)
    """One for each limit."""
    costs: list[list[float]] = field(default_factory=list)
    """[episode, limit], of the training episodes that have ended since `measured_at`."""
    ends_episodes: bool = False
    """Whether spending a budget ends the episode for the learner."""
    measured_at: int = 0
    adapted_at: int = 0


@dataclass
class CopyingState:
    """How far the copying of a rule has come."""

    fits: int = 0
    round_ends: int = 0
    """The step at which the round under way ends, or 0 between rounds."""
    newest_before: np.ndarray = field(default_factory=lambda: np.zeros(0, int))
    """The buffer's newest rows when that round began."""
    rng: str = ""
    """Of the rule's own chance."""


@dataclass
class RunState:
    logged_at: int = 0
    evaluated_at: int = 0
    saved_at: int = 0
    """The steps at which each periodic job last ran. -1 makes it due at once."""
    seconds: float = 0.0
    """Spent up to the latest checkpoint."""
    clock_start: float = 0.0
    """The value of `seconds` from which `max_seconds` counts."""
    stop_reason: str = ""
    best_score: float | None = None
    best_excess: float = 0.0
    excess: float = 0.0
    """How far the best policy and the latest were beyond the limits."""
    stale_evaluations: int = 0
    """Since the best."""
    champion: State | None = None
    """In self-play, the weights of the best policy so far."""
    opponent_checksums: list[int] | None = None
    episodes_since_row: int = 0
    success_keys: list[str] = field(default_factory=list)
    """Those of `is_success` and `success` that the env has given."""
    ranges: Ranges | None = field(default_factory=dict)
    """Of the observations in training. None if they were not kept from the start."""
    replay_failed: bool = False
    """Whether the training episode could not be replayed after an evaluation had borrowed its env."""
    copying: CopyingState | None = None
    copy_scores: list[float] | None = None
    """Per evaluation episode, of the policy just after it copied a rule or logs."""
    imitation_floor: float = 0.0
    """The weight below which imitation may not fade now, as a share of its first."""
    lagrangian: LagrangianState = field(default_factory=LagrangianState)

    def to_data(self) -> State:
        lagrangian = vars(self.lagrangian) | {"multipliers": list(map(vars, self.lagrangian.multipliers))}
        return vars(self) | {"lagrangian": lagrangian, "copying": self.copying and vars(self.copying)}

    def load(self, data: State) -> None:
        vars(self).update(vars(RunState(**data)))
        if isinstance(self.copying, dict):
            self.copying = CopyingState(**self.copying)
        if isinstance(self.lagrangian, dict):
            self.lagrangian = LagrangianState(**self.lagrangian)
            self.lagrangian.multipliers = [LagrangeMultiplier(**saved) for saved in data["lagrangian"]["multipliers"]]
