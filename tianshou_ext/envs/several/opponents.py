"""Which seats the keys of `opponents` name."""

from collections.abc import Collection, Hashable, Mapping, Sequence

from tianshou_ext.errors import UsageError, unknown
from tianshou_ext.settings.own import SELF


def plays(key: str, agent: str, agents: Collection[str]) -> bool:
    """A key is an agent's name, or else a prefix of names."""
    return agent == key if key in agents else agent.startswith(key)


def by_seat(opponents: Mapping[Hashable, object], agents: Sequence[Hashable]) -> dict[Hashable, object]:
    """The longest key that fits wins."""
    names, chosen = [str(agent) for agent in agents], dict[Hashable, object]()
    for key in sorted(opponents, key=lambda key: len(str(key))):
        seats = [a for a, name in zip(agents, names, strict=True) if plays(str(key), name, names)]
        if not seats:
            raise unknown("agent in opponents", str(key), names, f"The agents are {', '.join(names)}.")
        chosen |= dict.fromkeys(seats, opponents[key])
    if all(chosen.get(agent, SELF) != SELF for agent in agents):
        raise UsageError("opponents names every agent, so none is left for this run to play.")
    return chosen
