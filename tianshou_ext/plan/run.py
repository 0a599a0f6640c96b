"""What a run's settings tell the layers that carry it out: its schedules, its sizes and its kind."""

import math
from dataclasses import dataclass, field, replace
from typing import ClassVar, cast

from tianshou_ext.errors import UsageError
from tianshou_ext.plan.record import Record
from tianshou_ext.plan.run_options import ReplayOptions, RunOptions
from tianshou_ext.settings.declared import Values
from tianshou_ext.settings.limits import total_of
from tianshou_ext.settings.own import (
    SELF,
    is_rule,
)

MAY_BE_AUTO = ("steps", "compile", "vector_env")
"""A plan keeps these open while they are "auto", and they are settled before the run begins."""
VERDICT_SHARE = 0.2
"""Of the steps."""


def whole_rounds(steps: int, num_envs: int) -> int:
    """`steps` rounded up so that every env takes the same number."""
    return -(-steps // num_envs) * num_envs


@dataclass(frozen=True, kw_only=True)
class RunSettings(RunOptions):
    """Its methods are those of an on-policy run."""

    record: Record = field(default_factory=Record)
    """No setting, but what the run has settled by itself."""
    extra_steps: int = 0
    """No setting either. Those that the probe and the evaluations have taken so far."""

    sized_by: ClassVar[str] = "collect_steps"
    """The setting that decides `buffer_rows`."""

    @property
    def buffer_rows(self) -> int:
        return 2 * whole_rounds(self.collect_steps, self.num_envs)  # Room for a longer last collection.

    def rows_for(self, seats: int) -> int:
        """Of a buffer that takes the moves of so many seats."""
        return seats * self.buffer_rows

    @property
    def largest_batch(self) -> int:
        """A whole collection passes through the networks at once, but through one at a time."""
        return max(min(self.batch_size, self.collect_steps), self.collect_steps // 2)

    @property
    def priorities(self) -> Values | None:
        """The arguments of a prioritized buffer, or None for a uniform one."""
        return None

    @property
    def random_steps(self) -> int:
        return 0

    @property
    def passes(self) -> int:
        """How often an on-policy update goes through its collection."""
        return 1

    @property
    def previous(self) -> tuple[bool, bool]:
        """Whether the observations hold the previous action, and the previous reward."""
        return False, False

    @property
    def info_keys(self) -> tuple[str, ...]:
        """The keys of `info` that must be there at an episode's end."""
        scored = [self.score.removeprefix("info/")] if self.score.startswith("info/") else []
        return tuple(dict.fromkeys([*self.log_info, *scored, *map(total_of, self.limits)]))

    @property
    def builds(self) -> bool:
        """Whether its steps become machine code at some point."""
        return self.compile and self.record.compile_after is not None

    @property
    def gives_verdict(self) -> bool:
        if self.verdict_episodes is not None:
            return self.verdict_episodes > 0
        return self.baseline is not None or bool(self.limits) or (self.recipe == "auto" and self.eval_every > 0)

    @property
    def holds_out(self) -> bool:
        """Whether it is evaluated on another env than it trains on."""
        return self.eval_env is not None or bool(self.eval_env_kwargs)

    @property
    def rule(self) -> object:
        """That of `start_from`, or None."""
        return self.start_from if is_rule(self.start_from) else None

    @property
    def earlier_run(self) -> str | None:
        """That of `start_from`, or None."""
        return None if is_rule(self.start_from) else cast(str | None, self.start_from)

    @property
    def steps_to_copy(self) -> int:
        steps = self.planned_at(0)
        usual = min(max(steps // 10, 1000), 20_000, -(-steps // 2))
        return 0 if self.rule is None else min(self.copy_steps or usual, self.total_at(0))

    @property
    def is_live(self) -> bool:
        """Whether it has one copy of the env for everything, as on a real plant.

        All its env steps then count within `steps`, and no action is ever replayed.
        """
        return self.num_envs == 1 and not self.eval_envs

    @property
    def training_steps(self) -> int:
        return self._for_training(self.steps)

    def _for_training(self, steps: int) -> int:
        if not self.is_live:
            return steps
        for_verdict = int(VERDICT_SHARE * steps) if self.gives_verdict else 0
        return max(steps - for_verdict - self.extra_steps, 0)

    def planned_at(self, step: int) -> int:
        """The value that `steps` had at that step."""
        for until, total in self.record.replanned or ():
            if step < until:
                return int(total)
        return self.steps

    def total_at(self, step: int) -> int:
        """The training steps in all, as they were planned at that step."""
        return self._for_training(self.planned_at(step))

    def note_extra_steps(self, steps: int) -> None:
        """This and the next two methods make the only changes while a run lasts. All its parts share this object."""
        vars(self).update(extra_steps=steps)

    def replan(self, step: int, total: int) -> None:
        replanned = (*(self.record.replanned or ()), (step, float(self.steps)))
        vars(self).update(record=replace(self.record, replanned=replanned), steps=total)

    def cut_copy(self, step: int) -> None:
        vars(self).update(record=replace(self.record, copy_cut_at=step))

    @property
    def imitates(self) -> bool:
        """Whether it has a rule or demonstrations whose actions it learns from."""
        return self.rule is not None or self.demonstrations is not None

    def imitation_at(self, step: int) -> float:
        return 0.0

    def check(self) -> None:
        if not self.eval_every and (self.stop_at is not None or self.patience):
            raise UsageError("stop_at and patience watch the evaluations, so eval_every cannot be 0.")
        if not self.steps and (self.demonstrations is None or self.rule is not None):
            raise UsageError(
                "steps must be at least 1, unless the run only imitates demonstrations. Copying a rule takes steps: "
                "to do no more than that, set copy_steps to all of them."
            )
        if self.limits and self.opponents == SELF:
            raise UsageError("limits cannot bind self-play, where the policy is also its own opponent.")
        if self.limits and (self.all_seats or self.duel_episodes):
            raise UsageError("limits count the costs of one seat, so they rule out all_seats and duel_episodes.")
        if self.holds_out and self.eval_every and not self.eval_envs:
            raise UsageError("eval_env and eval_env_kwargs need envs of their own, so eval_envs cannot be 0.")
        if self.copy_steps and self.rule is None:
            raise UsageError("copy_steps is for copying a rule, so it needs one as start_from.")

    def next_collection(self, step: int) -> int:
        """Takes in a small remainder, since many epochs on that alone would harm the final policy."""
        count, left = (whole_rounds(steps, self.num_envs) for steps in (self.collect_steps, self.total_at(step) - step))
        return left if left < 1.5 * count else count

    def updates_by(self, step: int) -> int | None:
        """The gradient steps that are due once `step` is reached. None: each update decides for itself."""
        return None

    @property
    def total_updates(self) -> float:
        """About how many gradient steps the run makes."""
        due = self.updates_by(self.steps)
        return self.steps * self.passes / min(self.batch_size, self.collect_steps) if due is None else max(due, 0)


@dataclass(frozen=True, kw_only=True)
class OffPolicyRun(ReplayOptions, RunSettings):
    sized_by: ClassVar[str] = "buffer_size"

    @property
    def imitates(self) -> bool:
        return self.rule is not None or (self.demonstrations is not None and bool(self.imitation or not self.steps))

    def imitation_at(self, step: int) -> float:
        if not self.imitates:
            return 0.0
        copied = self.steps_to_copy
        left = 1 - max(0, step - copied) / max(1, (self.total_at(step) - copied) / 2)
        return self.imitation * max(left, 0) ** 3

    @property
    def buffer_rows(self) -> int:
        return self.buffer_size

    def rows_for(self, seats: int) -> int:
        return self.buffer_size

    @property
    def largest_batch(self) -> int:
        return self.batch_size

    @property
    def priorities(self) -> Values | None:
        return {"alpha": self.priority_alpha, "beta": self.priority_beta} if self.prioritized else None

    @property
    def random_steps(self) -> int:
        return whole_rounds(self.warmup_steps, self.num_envs) if self.rule is None else 0

    def next_collection(self, step: int) -> int:
        return whole_rounds(min(self.collect_steps, self.total_at(step) - step), self.num_envs)

    def updates_by(self, step: int) -> int:
        return math.floor(self.updates_per_step * (step - self.random_steps) + 1e-6)
