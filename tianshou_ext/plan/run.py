"""The settings of a run, apart from its algorithm's, and what they tell the layers that carry it out."""

import math
from dataclasses import dataclass, field, replace
from typing import ClassVar, Literal, cast

from tianshou_ext.algorithms.base.recipe import USUAL_STEPS, Recipe, RecipeName
from tianshou_ext.envs.vector import VectorKind
from tianshou_ext.errors import UsageError
from tianshou_ext.plan.record import Record
from tianshou_ext.settings.declared import Settings, Shapes, like, setting
from tianshou_ext.settings.limits import Limits, limits_setting, total_of
from tianshou_ext.settings.own import (
    SELF,
    Code,
    Wrapper,
    code_setting,
    functions_setting,
    is_rule,
    names_setting,
    object_setting,
    opponents_setting,
    player_setting,
    start_setting,
    wrappers_setting,
)

MAY_BE_AUTO = ("steps", "compile", "vector_env")
"""A plan keeps these open while they are "auto", and they are settled before the run begins."""


def whole_rounds(steps: int, num_envs: int) -> int:
    """`steps` rounded up so that every env takes the same number."""
    return -(-steps // num_envs) * num_envs


@dataclass(frozen=True, kw_only=True)
class RunSettings(Settings):
    """Its methods are those of an on-policy run."""

    recipe: RecipeName = like(Recipe, "recipe")
    steps: int = setting(
        USUAL_STEPS,
        "Env steps in all, summed over envs, warm-up included. 0: only imitate. auto: as many as fit in max_seconds.",
        ge=0,
    )
    seed: int = setting(
        0, "Decides the weights, the exploration, the batches and the envs.", Shapes.START, ge=0, lt=2**32
    )
    out: str | None = setting(None, "The run folder, new or empty. none: a new one under runs/.", Shapes.NOTHING)
    device: str = setting("auto", "auto, cpu, cuda or cuda:N.", Shapes.NOTHING)
    compile: bool = setting(
        False,
        "Compile the update and acting, which costs time at the start. auto: as far as the run repays that.",
        Shapes.NOTHING,
    )
    threads: int | None = setting(
        None, "Torch's CPU threads. none: 1, or up to 8 for large networks.", Shapes.NOTHING, ge=1
    )
    progress: bool = setting(True, "Show a progress bar.", Shapes.NOTHING)
    env_kwargs: dict = setting({}, "Arguments for the env, as NAME=VALUE.", Shapes.SCORES)
    eval_env: Code | None = code_setting(
        "The env for evaluations and the verdict, such as one with held-out data. none: the training env.",
        Shapes.SCORES,
        "ID|MODULE:NAME",
    )
    eval_env_kwargs: dict = setting(
        {}, "Changes to env_kwargs for evaluations and the verdict, such as held-out data.", Shapes.SCORES
    )
    finite_horizon: bool | Literal["auto"] = setting(
        "auto",
        "The time limit ends the task, so values do not bootstrap through it. auto: if the observation shows it.",
        Shapes.START,
    )
    episode_length: int | None = setting(
        None,
        "The longest episode that the recipe plans for. none: the time limit, or else measured.",
        Shapes.START,
        ge=1,
    )
    wrappers: tuple[Wrapper, ...] = wrappers_setting(
        "Put around every env, in order. Each may come with keywords.", Shapes.SCORES
    )
    opponents: object = opponents_setting(
        "Who plays the other agents: self, random, a run folder or a function.", Shapes.SCORES
    )
    opponent_pool: int = setting(10, "Earlier policies that self-play keeps as opponents.", ge=0, le=1000)
    all_seats: bool = setting(
        False,
        "In self-play, also learn from the moves that the current policy makes in the other seats.",
        Shapes.START,
    )
    duel_episodes: int = setting(
        0,
        "In self-play, a policy must match the best so far in twice so many games to replace it. 0: the score decides.",
        ge=0,
        le=10**6,
    )
    cooperative: bool | None = setting(
        None,
        "In self-play, the seats are partners, and are evaluated together. none: if random games pay them all alike.",
        Shapes.SCORES,
    )
    seed_episodes: bool = setting(False, "Seed the env at every reset, not only at its first.")
    num_envs: int = setting(1, "Envs that collect side by side.", Shapes.START, ge=1)
    vector_env: VectorKind = setting(
        "inline",
        "Where the envs step: this process, subprocesses or Ray. auto: slow envs in subprocesses.",
        Shapes.NOTHING,
    )
    collect_steps: int = setting(1, "Env steps between updates, rounded up to a multiple of num_envs.", ge=1)
    batch_size: int = setting(256, "Transitions per gradient step.", ge=1)
    anneal_lr: bool = setting(False, "Let every learning rate fall linearly to 0 at the last step.")
    eval_every: int = setting(10_000, "Env steps between evaluations. 0: never.", ge=0)
    eval_episodes: int = setting(10, "Episodes per evaluation.", Shapes.SCORES, ge=1, le=10**7)
    eval_envs: int = setting(
        5, "Envs that evaluate side by side. 0: borrow the training envs.", Shapes.SCORES, ge=0, le=1000
    )
    eval_max_steps: int = setting(30_000, "Cut an evaluation episode after this many steps.", Shapes.SCORES, ge=1)
    checkpoint_every: int = setting(
        50_000, "Env steps between checkpoints. 0: only when the run stops.", Shapes.NOTHING, ge=0
    )
    log_every: int = setting(1000, "Env steps between rows of metrics.csv.", Shapes.NOTHING, ge=1)
    log_info: tuple[str, ...] = names_setting(
        "Keys of info to log: KEY at each episode's last step, or KEY:sum, :mean, :min or :max over its steps.",
        Shapes.NOTHING,
    )
    score: str = setting(
        "mean",
        "What picks the best policy: mean (the return), info/KEY, or an agent's name or its prefix.",
        Shapes.SCORES,
    )
    baseline: object = player_setting(
        "Your rule, or a run folder, which the verdict compares the agent with.", Shapes.NOTHING
    )
    limits: Limits = limits_setting(
        "By key of info, the most that an episode's sum of it may be on average.", Shapes.START
    )
    verdict_episodes: int | None = setting(
        None,
        "The most episodes that each player plays for the verdict. 0: no verdict. none: as many as its time allows.",
        Shapes.NOTHING,
        ge=0,
        le=10**6,
    )
    stop_at: float | None = setting(None, "Stop once an evaluation reaches this score.")
    patience: int | None = setting(None, "Stop after this many evaluations without a new best score.", ge=1)
    max_seconds: float | None = setting(
        None,
        "Stop after training for this long. With steps=auto, the time for the whole run.",
        gt=0,
    )
    callbacks: tuple[Code, ...] = functions_setting(
        "Functions of a Progress, called after each row of metrics.csv.", Shapes.LEARNING
    )
    logger: object = object_setting(
        "A Tianshou logger, or a function that makes one. It gets every row.", Shapes.NOTHING
    )
    start_from: object = start_setting(
        "Your rule, which the run copies and then improves on. Or a run folder, whose networks it starts with.",
        Shapes.START,
    )
    copy_steps: int | None = setting(
        None,
        "Of steps, those in which the rule is copied. none: a tenth, but from 1,000 to 20,000 and at most half.",
        Shapes.START,
        ge=1,
    )
    demonstrations: object = object_setting(
        "Episodes to learn from: a Minari dataset or its id, or dicts of arrays.",
        Shapes.START,
        "ID|MODULE:NAME",
        by_content=True,
    )

    record: Record = field(default_factory=Record)
    """No setting, but what the run has settled by itself."""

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
    def priorities(self) -> dict[str, float] | None:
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
        steps = self.total_at(0)
        usual = min(max(steps // 10, 1000), 20_000, -(-steps // 2))
        return 0 if self.rule is None else min(self.copy_steps or usual, steps)

    def total_at(self, step: int) -> int:
        """The steps in all, as they were planned at that step."""
        for until, total in self.record.replanned or ():
            if step < until:
                return int(total)
        return self.steps

    def replan(self, step: int, total: int) -> None:
        """The only change to a run's settings while it lasts. All parts of the run share this object."""
        replanned = (*(self.record.replanned or ()), (step, float(self.steps)))
        vars(self).update(record=replace(self.record, replanned=replanned), steps=total)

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
class OffPolicyRun(RunSettings):
    buffer_size: int = setting(1_000_000, "Transitions that the replay buffer holds.", Shapes.START, ge=1)
    warmup_steps: int = setting(1000, "Steps with random actions before learning starts.", Shapes.START, ge=0)
    updates_per_step: float = setting(1.0, "Gradient steps per env step.", gt=0)
    prioritized: bool = setting(False, "Sample in proportion to TD error.", Shapes.START)
    priority_alpha: float = setting(0.6, "Exponent on the priorities.", Shapes.START, gt=0)
    priority_beta: float = setting(0.4, "Exponent on the importance weights.", ge=0, le=1)
    imitation: float = setting(
        1.0, "First weight of imitating the rule or the demonstrations. It fades by half of steps.", Shapes.START, ge=0
    )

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
    def priorities(self) -> dict[str, float] | None:
        return {"alpha": self.priority_alpha, "beta": self.priority_beta} if self.prioritized else None

    @property
    def random_steps(self) -> int:
        return whole_rounds(self.warmup_steps, self.num_envs) if self.rule is None else 0

    def next_collection(self, step: int) -> int:
        return whole_rounds(min(self.collect_steps, self.total_at(step) - step), self.num_envs)

    def updates_by(self, step: int) -> int:
        return math.floor(self.updates_per_step * (step - self.random_steps) + 1e-6)
