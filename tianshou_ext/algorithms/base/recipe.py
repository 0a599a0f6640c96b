"""What a recipe may know, and the choices that all recipes share. A recipe never sees the env's name."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

from gymnasium import Space, spaces

from tianshou_ext.nets.encoders import LARGE_IMAGE, SMALL_IMAGE, image_axes, is_byte_grid
from tianshou_ext.rewards.return_decomposition import MOST_FIELDS
from tianshou_ext.settings.declared import Settings, Shapes, Values, setting
from tianshou_ext.settings.own import is_rule
from tianshou_ext.spaces.observations import space_tree
from tianshou_ext.tree import leaves

RecipeName = Literal["auto", "classic"]
USUAL_STEPS = 100_000
LONGEST_PROBE = 2000
_PLACE_FIELDS = 4
_MAX_DEADLINE = 1000
_FIELDS_PER_ACTION = 24
"""A body with many motors, or a team, needs many sensors, and decay would take them away."""


MANY_COPIES = 16
_STEPS_PER_COPY = 1600
_EPISODES_PER_COPY = 8
_FEWEST_UPDATES = 8000


def steps_for_batched(copies: int, time_limit: int | None) -> int:
    """The budget of a batched simulator, where the user states none."""
    return max(USUAL_STEPS, copies * max(_STEPS_PER_COPY, _EPISODES_PER_COPY * (time_limit or 0)))


def _power_of_two(value: float) -> int:
    return 2 ** round(math.log2(value))


@dataclass(frozen=True, kw_only=True)
class Recipe(Settings):
    recipe: RecipeName = setting(
        "auto",
        "auto chooses settings from the env and the budget. classic follows the papers.",
        Shapes.START,
    )


@dataclass(frozen=True)
class Task:
    """The spaces are None while the env has not been opened."""

    observation_space: Space | None = None
    action_space: Space | None = None
    time_limit: int | None = None
    steps: int = USUAL_STEPS
    measured: bool = False
    """Whether `time_limit` only comes from random play, which a better policy may outlast."""
    self_play: bool = False
    game_moves: float = 100.0
    """One player's moves in a random game. Only measured where the task `is_board`."""
    goals: bool = False
    """Whether the env can say what a step would have earned under another goal."""
    flat: bool = False
    """Whether random play earns a constant reward. Only probed where the observation `is_place`."""
    living_pays: bool = True
    """Whether there is an alive bonus until a mistake ends the episode. Only probed for `ppo`, in long episodes."""
    deadline: int | None = None
    """The steps after which the time limit ends the task, if it does."""
    batched: bool = False
    """Whether the env is a simulator that steps its copies as tensors."""
    given: Values = field(default_factory=dict)
    """What a preset or the user set. These win, and the recipe fits itself around them."""

    @property
    def observed(self) -> list[Any]:
        """The space of each array in an observation."""
        return [] if self.observation_space is None else leaves(space_tree(self.observation_space))

    @property
    def image_side(self) -> int:
        """The shorter side of the largest image among the observations, or 0."""
        sides = (min(part.shape[axis] for axis in axes) for part in self.observed if (axes := image_axes(part)))
        return max(sides, default=0)

    @property
    def is_board(self) -> bool:
        return self.self_play and 0 < self.image_side < LARGE_IMAGE

    @property
    def action_values(self) -> int:
        """How many things are decided at a step, by all agents together. A choice is one."""
        own = [agent.space for agent in getattr(self.action_space, "agents", ())] or [self.action_space]
        return sum(math.prod(getattr(space, "shape", None) or ()) for space in own)

    @property
    def is_place(self) -> bool:
        """Whether an observation has a few measurements, such as coordinates, and no image."""
        fields = sum(math.prod(part.shape) for part in self.observed if isinstance(part, spaces.Box))
        return 0 < fields <= _PLACE_FIELDS

    def for_places(self) -> Values:
        """Fourier features for a maze, where a small network cannot otherwise tell nearby positions apart."""
        return {"waves": 32 if self.flat and self.given.get("encoder") is None else 0}

    @property
    def known_limit(self) -> int | None:
        """The time limit, unless it only stands for a random episode that never ended."""
        return None if self.time_limit == LONGEST_PROBE else self.time_limit

    @property
    def whole_episode(self) -> int | None:
        """The episode's length, if it is short enough to train on as one sequence."""
        short = self.time_limit is not None and self.time_limit <= 64
        return max(self.time_limit or 0, 8 if self.measured else 0) if short else None

    def discount(self, highest: float, lowest: float = 0.95) -> float:
        """A horizon of a fifth of the episode (Hansen et al. 2024), or of 100 steps if no limit is stated.

        Before a deadline, the last step counts nearly as much as the first. Too far a deadline is left out of sight.
        """
        if self.deadline is not None and self.deadline <= _MAX_DEADLINE:
            return round(min(max(1 - 1 / (5 * self.deadline), lowest), 1 - 1 / _MAX_DEADLINE), 4)
        return 0.99 if self.time_limit is None else round(min(max(1 - 5 / self.time_limit, lowest), highest), 4)

    @property
    def long_horizon(self) -> bool:
        """Whether `discount` looks 100 steps ahead, or more."""
        return self.discount(0.99) >= 0.99

    def affordable_discount(self, highest: float) -> float:
        """A longer horizon than `discount`'s, where a short episode leaves the budget enough of them to learn it."""
        horizon = min(self.time_limit or 0, self.by_budget(35, 0.5, 0, 100))
        return self.discount(highest, lowest=1 - 1 / max(horizon, 20))

    def by_budget(self, usual: float, power: float, low: float, high: float) -> float:
        """usual (steps / 100,000)^power, clipped to [low, high] and rounded to two digits."""
        return float(f"{min(max(usual * (self.steps / USUAL_STEPS) ** power, low), high):.2g}")

    def reporting(self, imitates: bool = False, **usual: int) -> Values:
        """Intervals no shorter than the usual ones, that keep a long run's evaluations and saves few.

        Lagrange multipliers and the imitation weight follow the evaluations, so with those a short run needs twenty.
        """
        watched = any(
            self.given.get(name) not in (None, ()) for name in ("stop_at", "patience", "max_seconds", "callbacks")
        )
        most = {"eval_every": self.steps if watched else 20, "checkpoint_every": 10}
        chosen = {name: max(every, self.steps // most[name]) for name, every in usual.items()}
        twenty = -(-self.steps // 20)
        needed = twenty if self.given.get("limits") else max(twenty, 500) if imitates else chosen["eval_every"]
        chosen["eval_every"] = min(needed, chosen["eval_every"])
        if self.batched:  # An evaluation takes a whole episode of every copy, however few it counts.
            rounds = 0 if watched or imitates or self.given.get("limits") else 8
            chosen["eval_every"] = max(chosen["eval_every"], rounds * self.copies * (self.known_limit or 0))
            chosen["eval_episodes"] = min(self.copies, 64)
        return chosen

    @property
    def copies(self) -> int:
        return self.given.get("num_envs", 1)

    @property
    def critic_only(self) -> tuple[str, ...]:
        return self.given.get("critic_only", ())

    def on_policy_for_many(self, usual: Values, agents: int = 1) -> Values:
        """Each copy still takes enough steps for GAE. Equal budgets get equally many updates, whatever the copies."""
        if self.copies < MANY_COPIES:
            return {}
        each = min(max(self.steps // (200 * self.copies), 8), 32)
        collect = max(usual["collect_steps"], each * self.copies)
        if collect <= 2048 and not self.batched:
            return {"collect_steps": collect}
        batch = min(max(usual["batch_size"], _power_of_two(5 * self.steps / 16_000 / agents)), 4096)
        return {"collect_steps": collect, "batch_size": batch, "epochs": 5, "recompute_advantage": False, "lr": 1e-3}

    def off_policy_for_many(self, usual: Values, per_step_of_all: int) -> Values:
        """Fresh steps are then cheap beside updates, so each step of all the copies gets a few large updates."""
        if self.copies < MANY_COPIES:
            return {}
        updates = min(usual["updates_per_step"], max(per_step_of_all / self.copies, _FEWEST_UPDATES / self.steps))
        larger = min(_power_of_two((usual["updates_per_step"] / updates) ** 0.5 / 2), 16)
        warmup = max(usual["warmup_steps"], min(4 * self.copies, self.steps // 10)) if usual["warmup_steps"] else 0
        return {"updates_per_step": updates, "batch_size": usual["batch_size"] * max(larger, 1), "warmup_steps": warmup}

    def for_any_units(self) -> Values:
        """What every algorithm gets, so that the env's units, constant rewards and useless fields do not matter."""
        sensors = sum(
            math.prod(part.shape) for part in self.observed if isinstance(part, spaces.Box) and part.dtype.kind == "f"
        )
        if isinstance(self.observation_space, spaces.Dict) and not isinstance(self.action_space, spaces.Box):
            one_hot = self.observation_space.spaces.get("prev_action")
            sensors -= spaces.flatdim(one_hot) if isinstance(one_hot, spaces.Box) else 0
        small = self.observation_space is not None and sum(map(spaces.flatdim, self.observed)) <= MOST_FIELDS
        return {
            "normalize_obs": True,
            "return_scaling": True,
            "share_late_pay": small and not (self.image_side or self.self_play),
            "field_decay": 0.0 if self.image_side or sensors <= _FIELDS_PER_ACTION * self.action_values else 0.1,
            "novelty": 0.0 if self.self_play or self.observation_space is None else "auto",
            "episode_length": self.time_limit,
        }

    def for_memory(self) -> Values:
        """What recurrent algorithms get. An RNN is slow to keep a cue that is near others, as adjacent codes are."""
        return {
            "skip_memory": not self.image_side,
            "memory_norm": True,
            "cell_bits": any(map(is_byte_grid, self.observed)) and self.given.get("encoder") is None,
        }

    def for_self_play(self) -> Values:
        """What self-play gets. Learning from all seats splits the buffer further, so not where the user sized it."""
        given = self.given
        if not self.self_play:
            return {}
        return {
            "all_seats": not (given.get("buffer_size") or given.get("limits")) and given.get("demonstrations") is None,
            "duel_episodes": 0
            if given.get("cooperative") or given.get("limits")
            else int(self.by_budget(10, 1, 10, 50)),
            "board_channels": 64 if 0 < self.image_side < SMALL_IMAGE and given.get("encoder") is None else 0,
        }

    def for_goals(self) -> Values:
        """HER on four samples in five, as in Andrychowicz et al. 2017. Then no reward is sparse, or delayed."""
        share = self.given.get("hindsight", 0.8 if self.goals and not self.given.get("share_late_pay") else 0.0)
        return {"hindsight": share, "share_late_pay": False, "novelty": 0.0} if share else {}

    @property
    def guided(self) -> bool:
        """Whether the run starts from a rule or from demonstrations."""
        return is_rule(self.given.get("start_from")) or self.given.get("demonstrations") is not None

    def replaying(self, most_warmup: int) -> Values:
        """What the off-policy algorithms start with: random play, or else imitation."""
        return {"warmup_steps": 0 if self.guided else min(most_warmup, self.steps // 10)}
