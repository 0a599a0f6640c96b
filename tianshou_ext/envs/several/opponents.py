"""Which seats the keys of `opponents` name."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

from tianshou_ext.errors import UsageError, unknown
from tianshou_ext.settings.own import SELF


def plays(key: str, agent: str, agents: Collection[str]) -> bool:
    """A key is an agent's name, or else a prefix of names that does not cut a number in two: p_1 is not p_10."""
    if key in agents or not agent.startswith(key):
        return agent == key
    return not (key[-1:].isdigit() and agent[len(key)].isdigit())


def by_seat(
    opponents: Mapping[Any, object], agents: Sequence[Hashable], what: str = "opponents"
) -> dict[Hashable, object]:
    """The longest key that fits wins."""
    names = [str(agent) for agent in agents]
    chosen = dict[Hashable, object]()
    for key in sorted(opponents, key=lambda key: len(str(key))):
        seats = [a for a, name in zip(agents, names, strict=True) if plays(str(key), name, names)]
        if not seats:
            raise unknown(f"agent in {what}", str(key), names, f"The agents are {', '.join(names)}.")
        chosen |= dict.fromkeys(seats, opponents[key])
    if what == "opponents" and all(chosen.get(agent, SELF) != SELF for agent in agents):
        raise UsageError("opponents names every agent, so none is left for this run to play.")
    return chosen
