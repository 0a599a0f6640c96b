"""How a run's env meets its policy, as data that can be saved without the env's code."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from gymnasium import Space, spaces

from tianshou_ext.envs.wrappers import PreviousFormat
from tianshou_ext.errors import UsageError
from tianshou_ext.spaces.by_column import Labelled, Quantity
from tianshou_ext.spaces.joint import JointFormat
from tianshou_ext.spaces.structured import ActionFormat, is_structured
from tianshou_ext.spaces.text import is_text
from tianshou_ext.tree import State


@dataclass(frozen=True)
class Interface:
    """The raw env's spaces, keyed by name for several agents, and what is added to observations."""

    observation_space: Any
    action_space: Any
    state_space: Space | None = None
    prev_action: bool = False
    prev_reward: bool = False
    one_choice: bool = False
    """Whether the parts of a Tuple or Dict action are merged into one Discrete."""

    @property
    def agents(self) -> list[str]:
        """Empty for a single-agent env."""
        return list(self.action_space) if isinstance(self.action_space, dict) else []

    def joint(self) -> JointFormat:
        return JointFormat(self.observation_space, self.action_space, self.state_space)

    def action_format(self) -> ActionFormat | None:
        return ActionFormat(self.action_space, self.one_choice) if is_structured(self.action_space) else None

    def flat_actions(self) -> Space:
        return flat.space if (flat := self.action_format()) else self.action_space

    def previous(self) -> PreviousFormat | None:
        if not (self.prev_action or self.prev_reward):
            return None
        return PreviousFormat(self.observation_space, self.flat_actions(), self.prev_action, self.prev_reward)

    def policy_spaces(self) -> tuple[Space, Space]:
        if self.agents:
            joint = self.joint()
            return joint.observation_space, joint.action_space
        previous = self.previous()
        return self.observation_space if previous is None else previous.space, self.flat_actions()

    def check_same(self, given: "Interface") -> None:
        """Names the first part that differs."""
        then, now = (vars(Interface.from_data(side.to_data())) for side in (self, given))
        for name in then:
            for path, old, new in _differences(then[name], now[name], name.replace("_", " ")):
                raise UsageError(f"The run was trained on another {path}: {old} there, and {new} here.")

    def to_data(self) -> State:
        return {name: _to_data(value) for name, value in vars(self).items()}

    @classmethod
    def from_data(cls, data: State) -> "Interface":
        return cls(**{name: _from_data(value) for name, value in data.items()})


def _differences(old: Any, new: Any, path: str) -> Iterator[tuple[str, object, object]]:
    if type(old) is type(new) and isinstance(old, dict | spaces.Dict | spaces.Tuple):
        parts = [dict(enumerate(side)) if isinstance(side, spaces.Tuple) else dict(side) for side in (old, new)]
        for key in parts[0] | parts[1]:
            yield from _differences(parts[0].get(key, "nothing"), parts[1].get(key, "nothing"), f"{path}[{key!r}]")
    elif old != new:
        yield path, old, new


def _to_data(space: object) -> object:
    if isinstance(space, dict):
        return ["agents", {name: _to_data(part) for name, part in space.items()}]
    if isinstance(space, spaces.Dict):
        return ["Dict", {key: _to_data(part) for key, part in space.spaces.items()}]
    if isinstance(space, spaces.Tuple):
        return ["Tuple", [_to_data(part) for part in space.spaces]]
    if isinstance(space, Quantity):
        return ["Quantity", float(space.low), float(space.high)]
    if isinstance(space, Labelled):
        return ["Labelled", space.labels]
    if isinstance(space, spaces.Box):
        return ["Box", {"low": space.low, "high": space.high, "dtype": str(space.dtype)}]
    if isinstance(space, spaces.Discrete):
        return ["Discrete", {"n": int(space.n), "start": int(space.start)}]
    if isinstance(space, spaces.MultiDiscrete):
        return ["MultiDiscrete", {"nvec": space.nvec, "start": space.start, "dtype": str(space.dtype)}]
    if is_text(space):
        return ["Text", {"max_length": 1}]  # Neither its length nor its alphabet matters to a policy.
    return ["MultiBinary", {"n": space.n}] if isinstance(space, spaces.MultiBinary) else space


def _from_data(data: Any) -> Any:
    match data:
        case ["agents", parts]:
            return {name: _from_data(part) for name, part in parts.items()}
        case ["Dict", parts]:
            return spaces.Dict([(key, _from_data(part)) for key, part in parts.items()])
        case ["Tuple", parts]:
            return spaces.Tuple([_from_data(part) for part in parts])
        case ["Quantity", low, high]:
            return Quantity(low, high)
        case ["Labelled", labels]:
            return Labelled(labels)
        case ["Box" | "Discrete" | "MultiDiscrete" | "MultiBinary" | "Text" as kind, arguments]:
            return getattr(spaces, kind)(**arguments)
    return data
