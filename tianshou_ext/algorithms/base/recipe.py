"""What a recipe may know, and the choices that all recipes share. A recipe never sees the env's name."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

from gymnasium import Space, spaces

from tianshou_ext.nets.encoders import SMALL_IMAGE, image_axes, is_byte_grid
from tianshou_ext.rewards.regression import MOST_FIELDS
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
_USUAL_LIMIT = 500
_USUAL_COLLECTION = 2048
_STEPS_PER_COPY = 1600
_EPISODES_PER_COPY = 8
_FEWEST_UPDATES = 8000


def steps_for_batched(copies: int, time_limit: int | None) -> int:
    """The budget of a batched simulator, where the user states none."""
    return max(USUAL_STEPS, copies * max(_STEPS_PER_COPY, _EPISODES_PER_COPY * (time_limit or 0)))


def is_watched(given: Values) -> bool:
    """Whether something may stop the run after an evaluation."""
    return any(given.get(name) not in (None, ()) for name in ("stop_at", "patience", "max_seconds", "callbacks"))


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
    """In self-play, one player's moves in a random game."""
    goals: bool = False
    """Whether the env can say what a step would have earned under another goal."""
    flat: bool = False
    """Whether random play earns a constant reward. Only probed where the observation `is_place`."""
    deadline: int | None = None
    """The steps after which the time limit ends the task, if it does."""
    given: Values = field(default_factory=dict)
    """What a preset or the user set. These win, and the recipe fits itself around them."""

    @property
    def observed(self) -> list[Any]:
        """The space of each array in an observation."""
        return [] if self.observation_space is None else leaves(space_tree(self.observation_space))

    @property
    def fields(self) -> int:
        return sum(math.prod(part.shape) for part in self.observed)

    @property
    def image_side(self) -> int:
        """The shorter side of the largest image among the observations, or 0."""
        sides = (min(part.shape[axis] for axis in axes) for part in self.observed if (axes := image_axes(part)))
        return max(sides, default=0)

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
        return max(self.time_limit, 8) if self.time_limit is not None and self.time_limit <= 64 else None

    def discount(self, highest: float, lowest: float = 0.95) -> float:
        """A horizon of a fifth of the episode (Hansen et al. 2024), or of 100 steps if no limit is stated.

        Before a deadline, the last step counts nearly as much as the first. Too far a deadline is left out of sight.
        """
        if self.deadline is not None and self.deadline <= _MAX_DEADLINE:
            return round(min(max(1 - 1 / (5 * self.deadline), lowest), 1 - 1 / _MAX_DEADLINE), 4)
        return round(min(max(1 - 5 / (self.time_limit or _USUAL_LIMIT), lowest), highest), 4)

    @property
    def long_horizon(self) -> bool:
        """Whether `discount` looks 100 steps ahead, or more."""
        return self.discount(0.99) >= 0.99

    @property
    def n_step(self) -> int:
        """1 to 3. A long horizon takes many single steps to cross. Over a short one, later actions only add noise."""
        return min(max(int(0.0301 / (1 - self.discount(0.99))), 1), 3)

    def affordable_discount(self, highest: float) -> float:
        """A longer horizon than `discount`'s, where a short episode leaves the budget enough of them to learn it."""
        horizon = min(self.time_limit or 0, self.by_budget(35, 0.5, 0, 100))
        return self.discount(highest, lowest=1 - 1 / max(horizon, 20))

    def by_budget(self, usual: float, power: float, low: float, high: float) -> float:
        """usual (steps / 100,000)^power, clipped to [low, high] and rounded to two digits."""
        return float(f"{min(max(usual * (self.steps / USUAL_STEPS) ** power, low), high):.2g}")

    def collection(self, share: float = 1.0) -> int:
        """An on-policy collection for that share of the budget: 1,024 steps at 100,000, and twice that at 400,000."""
        return min(max(2 ** math.floor(10 + math.log2(share * self.steps / USUAL_STEPS) / 2), 512), _USUAL_COLLECTION)

    def reporting(self, *, eval_every: int, checkpoint_every: int) -> Values:
        """Intervals no shorter than these, that keep a long run's evaluations and saves few.

        Limits and a start from an expert are steered by the evaluations, so with those a short run needs twenty.
        """
        if not is_watched(self.given):
            eval_every = max(eval_every, self.steps // 20)
        if self.guided or self.given.get("limits"):
            eval_every = min(eval_every, max(-(-self.steps // 20), 100))
        return {"eval_every": eval_every, "checkpoint_every": max(checkpoint_every, self.steps // 10)}

    @property
    def copies(self) -> int:
        return self.given.get("num_envs", 1)

    @property
    def critic_only(self) -> tuple[str, ...]:
        return self.given.get("critic_only", ())

    def on_policy_for_many(self, usual: Values, agents: int = 1) -> Values:
        """Each copy still takes enough steps for GAE. Equal budgets get equally many updates, whatever the copies."""
        each = min(max(self.steps // (200 * self.copies), 8), 32)
        collect = max(usual["collect_steps"], each * self.copies)
        if collect <= _USUAL_COLLECTION:
            return {"collect_steps": collect}
        batch = min(max(usual["batch_size"], _power_of_two(5 * self.steps / 16_000 / agents)), 4096)
        # Large batches make wide layers cheap for each sample, and there are then few collections to fit them to.
        width = min(_power_of_two(8 * max(self.fields / agents, 16)), 512)
        many = {"collect_steps": collect, "batch_size": batch, "epochs": 5, "recompute_advantage": False, "lr": 1e-3}
        return many | {"hidden_sizes": tuple(max(own, width) for own in usual["hidden_sizes"])}

    def off_policy_for_many(self, usual: Values, per_step_of_all: int) -> Values:
        """Fresh steps are then cheap beside updates, so each step of all the copies gets a few large updates."""
        updates = min(usual["updates_per_step"], max(per_step_of_all / self.copies, _FEWEST_UPDATES / self.steps))
        larger = min(_power_of_two((usual["updates_per_step"] / updates) ** 0.5 / 2), 16)
        return {"updates_per_step": updates, "batch_size": usual["batch_size"] * max(larger, 1)}

    @property
    def _previous_action(self) -> int:
        """The fields of the previous action, which a recurrent policy sees. They are no sensors."""
        parts = getattr(self.observation_space, "spaces", ())
        return sum(spaces.flatdim(parts[key]) for key in parts if key == "prev_action")

    def for_any_units(self) -> Values:
        """What every algorithm gets, so that the env's units, constant rewards and outside noise do not matter."""
        sensors = sum(math.prod(part.shape) for part in self.observed if part.dtype.kind == "f")
        # Decay would undo the copy of an expert, and a body with many motors, or a team, needs many sensors.
        cluttered = sensors - self._previous_action > _FIELDS_PER_ACTION * self.action_values
        small = 0 < sum(map(spaces.flatdim, self.observed)) <= MOST_FIELDS and not self.image_side
        return {
            "normalize_obs": True,
            "return_scaling": True,
            "share_late_pay": small,
            "remove_outside_noise": small,
            "field_decay": 0.1 if cluttered and not (self.image_side or self.guided) else 0.0,
            "novelty": "auto",
            "episode_length": self.time_limit,
        }

    def for_one_agent(self) -> Values:
        """That, and the encoder's settings. A network is slow to tell adjacent codes apart by their size."""
        bits = any(map(is_byte_grid, self.observed)) and self.given.get("encoder") is None
        return self.for_any_units() | {"cell_bits": bits}

    def for_memory(self) -> Values:
        return {"skip_memory": not self.image_side, "memory_norm": True}

    def for_self_play(self) -> Values:
        """What self-play gets. Learning from all seats splits the buffer further, so not where the user sized it."""
        given = self.given
        if not self.self_play:
            return {}
        values = {"novelty": 0.0, "share_late_pay": False, "remove_outside_noise": False}
        values |= {"board_channels": 64 if 0 < self.image_side < SMALL_IMAGE and given.get("encoder") is None else 0}
        if given.get("limits"):  # They count the costs of one seat.
            return values
        all_seats = not given.get("buffer_size") and given.get("demonstrations") is None
        return values | {"all_seats": all_seats, "duel_episodes": int(self.by_budget(10, 1, 10, 50))}

    def for_goals(self) -> Values:
        """HER on four samples in five, as in Andrychowicz et al. 2017. Then no reward is sparse, or delayed."""
        rewritten = self.given.get("share_late_pay") or self.given.get("remove_outside_noise")
        if not self.given.get("hindsight", self.goals and not rewritten):
            return {}
        return {"hindsight": 0.8, "share_late_pay": False, "remove_outside_noise": False, "novelty": 0.0}

    @property
    def guided(self) -> bool:
        """Whether the run starts from a rule or from demonstrations."""
        return is_rule(self.given.get("start_from")) or self.given.get("demonstrations") is not None

    def replaying(self, most_warmup: int) -> Values:
        """What the off-policy algorithms start with: random play, or else imitation."""
        return {"warmup_steps": 0 if self.guided else min(max(most_warmup, 4 * self.copies), self.steps // 10)}
