"""What a run concludes about its agent, and the file that keeps it."""

import dataclasses
import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from tianshou_ext.errors import UsageError
from tianshou_ext.store.archive import atomic_write
from tianshou_ext.tree import tree_map

Outcome = Literal["better", "level", "worse", "unknown"]
_OUTDATED = "This is the verdict of step"


class Difference(NamedTuple):
    """A mean difference and its 95% interval, which is NaN where there is none."""

    mean: float
    low: float
    high: float


@dataclass(frozen=True)
class Finding:
    name: str
    message: str
    """What was seen, and what to try."""

    def __str__(self) -> str:
        return f"{self.name}: {self.message}"


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    """It is "unknown" where the episodes do not show which of the others is true."""
    against: Literal["baseline", "constant", "random", "logs"]
    difference: Difference
    """The agent's score less that yardstick's."""
    summary: str
    findings: list[Finding] = field(default_factory=list)
    scores: dict[str, float] = field(default_factory=dict)
    """The mean of "agent" and of each yardstick that played, all over the same episodes."""
    episodes: int = 0
    constant: str | None = None
    """The kind of constant action that did best."""
    within_limits: bool | None = True
    """Whether the agent's mean of each limited cost is at most its bound. None if the episodes do not show that."""
    costs: dict[str, dict[str, Difference]] = field(default_factory=dict)
    """For the same players as `scores`, by key of `limits`: an episode's mean sum, and its interval."""
    policy: str | None = None
    """The file in the run folder that was judged, and that the run delivers. None if it has trained on since."""
    step: int | None = None
    """Where the run stood."""
    estimate: Difference | None = None
    """Of a run from logs alone: the gain over `against` in a second simulator. None where the logs allow none."""

    def outdated(self, step: int) -> "Verdict":
        """As it is kept once the run has trained on from `step`."""
        if self.summary.startswith(_OUTDATED):
            return self
        summary = f"{_OUTDATED} {step:,}, and the run has trained on since. {self.summary}"
        return dataclasses.replace(self, summary=summary, policy=None, step=step)

    def __str__(self) -> str:
        return "\n".join([self.summary, *(f"- {finding}" for finding in self.findings)])

    def write(self, path: Path) -> None:
        content = dataclasses.asdict(self) | {"difference": self.difference._asdict()}
        content["costs"] = {who: {key: cost._asdict() for key, cost in own.items()} for who, own in self.costs.items()}
        content["estimate"] = self.estimate and self.estimate._asdict()
        with atomic_write(path) as file:
            file.write(json.dumps(without_nan(content), indent=2).encode())

    @classmethod
    def read(cls, path: Path) -> "Verdict":
        try:
            content = json.loads(path.read_bytes())
            costs = {who: {key: _read(own[key]) for key in own} for who, own in content.get("costs", {}).items()}
            findings = [Finding(**finding) for finding in content["findings"]]
            content["estimate"] = content.get("estimate") and _read(content["estimate"])
            return cls(**content | {"difference": _read(content["difference"]), "findings": findings, "costs": costs})
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise UsageError(f"{path} is damaged ({error!r}). Resume the run to get a new verdict.") from error


def _read(saved: dict[str, float | None]) -> Difference:
    return Difference(**{name: math.nan if value is None else value for name, value in saved.items()})


def without_nan(content: object) -> object:
    """JSON has no NaN, so it becomes null."""

    def plain(value: object) -> object:
        if isinstance(value, list):
            return list(map(without_nan, value))
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return tree_map(plain, content)
