"""Values as a distance from a running centre, in units of their running spread (PopArt, van Hasselt et al. 2016).

A fixed income of 100 a step adds 10,000 to every value and changes nothing that matters. Rewards must not be
shifted, since that changes the best policy where episodes can end. The critic's output can be.
"""

import numpy as np

from tianshou_ext.replay.returns import gae
from tianshou_ext.replay.rows import Read, Rows
from tianshou_ext.rewards.reader import Reader
from tianshou_ext.rewards.scales import RETURN_RANGE, Move, Scale
from tianshou_ext.spaces.joint import ABSENT, ACTING
from tianshou_ext.tree import Fields

_SLACK = 0.25
"""How far the targets may drift, in units, before the centre and the unit follow."""
_FLOOR = 0.05
"""The smallest unit, as a share of the largest so far."""
_OTHER_UNITS = 10.0
"""Rewards that differ by this factor from those that a loaded critic knew are taken to be in other units."""


class Centred(Scale):
    """The first centre and unit come from the rewards. Then they follow the critic's targets, and forget the past.

    Agents that share a critic share its last layer, so each has its own first values, and all move together.
    """

    def __init__(self, gamma: float, agents: tuple[int, ...] = ()) -> None:
        self.gamma = gamma
        self.reader = Reader(unit=np.ones(agents), centre=np.zeros(agents), known=np.zeros(agents, bool))
        self.reader.kept |= {"loaded": False, "mean": 0.0, "square": 1.0, "of_largest": 1.0}
        self.saved = {"centring": self.reader}

    @property
    def unit(self) -> np.ndarray:
        return self.reader.kept["unit"]

    @unit.setter
    def unit(self, unit: np.ndarray) -> None:
        self.reader.kept["unit"] = unit

    @property
    def centre(self) -> np.ndarray:
        return self.reader.kept["centre"]

    def catch_up(self, rows: Rows, read: Read) -> None:
        """Until an agent's first reward, any unit will do."""
        kept = self.reader.kept
        if kept["known"].all():
            return
        paid = np.zeros_like(kept["known"])
        for _, index in self.reader.fresh(rows):
            paid = paid | (read(rows, index) != 0).any(0)
        if not (first := np.asarray(paid & ~kept["known"])).any():
            return
        centre, unit = self._from_rewards(rows, read)
        if kept["loaded"]:
            alike = np.maximum(unit / self.unit, self.unit / unit) < _OTHER_UNITS
            first = first & ~(alike & (abs(centre - self.centre) < _OTHER_UNITS * np.maximum(unit, self.unit)))
        kept |= {"centre": np.where(first, centre, self.centre), "unit": np.where(first, unit, self.unit)}
        kept |= {"known": np.asarray(kept["known"] | paid), "mean": 0.0, "square": 1.0, "of_largest": 1.0}

    def _from_rewards(self, rows: Rows, read: Read) -> tuple[np.ndarray, np.ndarray]:
        index, linked = rows.ordered()
        rewards, columns, found = read(rows, index), rows.columns, []
        if not self.unit.ndim:
            return np.array(first_guess(rewards, linked, columns["terminated"][index], self.gamma)).T  # type: ignore[return-value]
        for own, before, after in zip(
            rewards.T, *(columns[key]["status"][index].T for key in ("obs", "obs_next")), strict=True
        ):
            acts = before == ACTING
            found.append(
                first_guess(own[acts], (linked & (after == ACTING))[acts], (after == ABSENT)[acts], self.gamma)
            )
        return np.array(found).T  # type: ignore[return-value]

    def follow(self, mean: float, square: float, share: float) -> Move | None:
        kept = self.reader.kept
        if not kept["known"].any():
            return None
        kept["mean"] += share * (mean - kept["mean"])
        kept["square"] += share * (square - kept["square"])
        shift, variance = kept["mean"], max(kept["square"] - kept["mean"] ** 2, 0.0)
        factor = max(variance**0.5, _FLOOR / kept["of_largest"])
        if abs(shift) <= _SLACK and max(factor, 1 / factor) <= 1 + _SLACK:
            return None
        kept |= {"centre": np.asarray(self.centre + shift * self.unit), "unit": np.asarray(self.unit * factor)}
        kept |= {"mean": 0.0, "square": variance / factor**2, "of_largest": min(kept["of_largest"] * factor, 1.0)}
        return Move(shift, factor)

    def forget_rows(self) -> None:
        self.reader.forget_rows()

    def forget_buffer(self) -> None:
        loaded = bool(self.reader.kept["known"].any())
        self.start_again()
        self.reader.kept["loaded"] = loaded

    def start_again(self) -> None:
        self.reader.kept |= {"known": np.zeros(self.unit.shape, bool), "loaded": False}
        self.forget_rows()

    def into_unit(self, batch: Fields) -> None:
        """The part of the centre that the discount takes away is paid out of the reward."""
        shape = self.unit.shape + (1,) * (batch["reward"].ndim - self.unit.ndim)
        reward = batch["reward"] - (1 - batch["discount"]) * self.centre.reshape(shape)
        batch["reward"], batch["per_unit"] = reward / self.unit.reshape(shape), 1 / self.unit[..., None]


def first_guess(rewards: np.ndarray, linked: np.ndarray, terminated: np.ndarray, gamma: float) -> tuple[float, float]:
    """The one value for all states that has no TD error on average, and the spread of the returns around it.

    Rewards that never vary keep the centre at 0. A cost per step then makes what is untried look good.
    """
    leak = 1 - gamma * ~terminated
    centre = rewards.sum() / leak.sum() if leak.any() else 0.0
    nothing = np.zeros(len(rewards))
    returns = gae(rewards - leak * centre, nothing, nothing, linked, gamma, 1.0)
    if (largest := np.abs(returns).max(initial=0)) <= 1e-9 * abs(centre):
        return 0.0, abs(centre) / RETURN_RANGE or 1.0
    return centre, largest * max(np.sqrt(np.mean((returns / largest) ** 2)), 1 / RETURN_RANGE)
