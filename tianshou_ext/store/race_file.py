"""The record of a race: who runs, how the budget is split, and what each run scored."""

import dataclasses
import json
import math
from dataclasses import dataclass, field
from pathlib import Path

from tianshou_ext.errors import UsageError
from tianshou_ext.settings.declared import Values
from tianshou_ext.store.archive import atomic_write
from tianshou_ext.store.migrations import check_version
from tianshou_ext.store.state_dicts import FORMAT_VERSION

RACE = "race.json"


@dataclass(frozen=True)
class Candidate:
    name: str
    """How it differs from the first, in a few words."""
    algorithm: str
    settings: Values = field(default_factory=dict)
    lesson: str = ""
    """What is learnt if it beats the first."""


@dataclass
class Result:
    """Of one run. A candidate has a new one in each round that it reaches."""

    candidate: int
    round: int
    seed: int
    steps: int = 0
    scores: list[float] = field(default_factory=list)
    """On the episodes that all runs of the race play."""
    excess: float = 0.0
    """How far it is beyond the limits."""
    curve: list[list[float]] = field(default_factory=list)
    """The steps of its evaluations, and their scores."""
    error: str = ""

    @property
    def folder(self) -> str:
        return f"round-{self.round}-candidate-{self.candidate}-seed-{self.seed}"

    @property
    def score(self) -> float:
        return math.fsum(self.scores) / len(self.scores) if self.scores else -math.inf

    @property
    def is_over(self) -> bool:
        return bool(self.scores or self.error)


@dataclass
class Race:
    candidates: list[Candidate]
    heats: list[int]
    """How many run in each round before the final."""
    lanes: int
    """Runs at a time, the first candidate's among them."""
    budget: float
    """Of one lane, in seconds if it is `timed`, and else in steps."""
    timed: bool
    episodes: int
    seed: int
    runs: list[Result] = field(default_factory=list)
    winner: str = ""
    """Its `folder`."""
    summary: str = ""
    format: int = FORMAT_VERSION

    def write(self, folder: Path) -> None:
        with atomic_write(folder / RACE) as file:
            file.write(json.dumps(dataclasses.asdict(self), indent=1).encode())

    @classmethod
    def read(cls, folder: Path) -> "Race | None":
        if not (path := folder / RACE).is_file():
            return None
        try:
            content = json.loads(path.read_bytes())
            check_version(content["format"], path)
            candidates = [Candidate(**own) for own in content["candidates"]]
            return cls(**content | {"candidates": candidates, "runs": [Result(**own) for own in content["runs"]]})
        except UsageError:
            raise
        except (ValueError, KeyError, TypeError) as error:
            raise UsageError(f"{path} is damaged ({error!r}). A finished run does without it.") from error

    def round_name(self, number: int) -> str:
        return "final" if number == len(self.heats) else f"heat {number + 1}"
