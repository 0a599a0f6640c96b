"""The report's sections on a run from logs: how good its simulator is, and where its agent departs from the logs."""

from dataclasses import dataclass

import numpy as np
import torch

from tianshou_ext.inference.agent import Agent
from tianshou_ext.judging.play.words import number
from tianshou_ext.judging.report import pictures
from tianshou_ext.logs.dynamics import MEMBERS
from tianshou_ext.logs.learnt import LearntEnv, at_most
from tianshou_ext.logs.record import Logs
from tianshou_ext.logs.simulator import by_column, side_by_side
from tianshou_ext.spaces.by_column import Labelled

_MOST_ROWS = 5000
_MOST_PICTURES = 9
_FIELDS_PER_ACTION = 3
_AHEAD = 10


@dataclass(frozen=True)
class LogSections:
    description: str
    episodes: int
    """Those that were held out."""
    errors: list[list[str]]
    forecasts: list[pictures.Picture]
    changes: list[list[str]]
    departures: list[pictures.Picture]


@torch.no_grad()
def log_sections(env: LearntEnv, agent: Agent) -> LogSections:
    logs = at_most(env.held_out, _MOST_ROWS)
    followed = _followed(env, logs, 1)
    ahead = _followed(env, logs, _AHEAD)
    names = [*logs.observation_space, logs.reward_name, *logs.cost_names]
    is_label = [isinstance(part, Labelled) for part in logs.observation_space.values()]
    is_label += [False] * (len(names) - len(is_label))
    errors = [["column", "next step", f"{_AHEAD} steps ahead", "for scale: always guessing its usual value"]]
    for place, name in enumerate(names):
        real = followed[1][:, place]
        usual = np.bincount(real.astype(int)).argmax() if is_label[place] else real.mean()
        misses = [own[0][:, place] - own[1][:, place] for own in (followed, ahead)] + [real - usual]
        errors.append([name, *(_error(own, is_label[place]) for own in misses)])
    forecasts = [
        pictures.scatter(f"{name}: predicted against logged", "logged", {"next step": (real, predicted)})
        for name, predicted, real in list(zip(names, followed[0].T, followed[1].T, strict=True))[-_MOST_PICTURES:]
    ]
    return LogSections(str(env.logs), logs.episodes, errors, forecasts, *_departures(env, logs, agent))


def _error(misses: np.ndarray, is_label: bool) -> str:
    if not len(misses):
        return "-"
    return f"{np.mean(misses != 0):.0%} wrong" if is_label else number(np.sqrt(np.square(misses).mean()))


def _followed(env: LearntEnv, logs: Logs, steps: int) -> tuple[np.ndarray, np.ndarray]:
    """From each row, under the logged actions: the predicted and the logged observation, reward and costs."""
    breaks = np.r_[0, np.cumsum(~logs.goes_on)]
    rows = np.flatnonzero(breaks[steps:] == breaks[:-steps])
    obs = torch.tensor(logs.observations[rows])
    for step in range(steps):
        prediction = env.dynamics(obs, torch.tensor(logs.actions[rows + step]), torch.tensor(rows) % MEMBERS, None)
        obs = prediction.obs
    last = rows + steps - 1
    real = np.column_stack([logs.observations[last + 1], logs.rewards[last], logs.costs[last]])
    return torch.cat([obs, prediction.earned], 1).numpy(), real


def _departures(env: LearntEnv, logs: Logs, agent: Agent) -> tuple[list[list[str]], list[pictures.Picture]]:
    """In the logged situations. Each action is drawn against the fields that its change follows most closely."""
    obs = torch.tensor(logs.observations)
    agent.reset()
    ours = side_by_side(logs.action_space, agent.act_batch(by_column(logs.observation_space, obs)))
    usual = env.behaviour.sample(obs, None)
    unsupported = (env.behaviour.log_density(obs, ours) < env.behaviour.log_threshold).float().mean(1)
    changes = [["action", "varied in the logs", "the agent's usual change", "the agent leaves what the logs show"]]
    drawn = []
    fields = list(logs.observation_space)
    for place, (name, part) in enumerate(logs.action_space.items()):
        change = (ours - usual)[:, place].numpy()
        size = (
            f"another choice in {np.mean(change != 0):.0%}"
            if isinstance(part, Labelled)
            else number(np.abs(change).mean())
        )
        changes.append([name, f"in {env.variation[place]:.0%} of rows", size, f"in {unsupported[place]:.0%} of rows"])
        explained = [_explained(change, own) for own in logs.observations.T]
        for field in np.argsort(explained)[::-1][:_FIELDS_PER_ACTION]:
            seen = _labelled(logs.observation_space[fields[field]], logs.observations[:, field])
            points = {"logs": logs.actions[:, place], "agent": ours[:, place].numpy()}
            both = {who: (seen, _labelled(part, own)) for who, own in points.items()}
            drawn.append(pictures.scatter(f"{name} against {fields[field]}", fields[field], both))
    return changes, drawn[:_MOST_PICTURES]


def _labelled(part: object, values: np.ndarray) -> np.ndarray:
    return np.array(part.labels)[values.astype(int)] if isinstance(part, Labelled) else values


def _explained(values: np.ndarray, field: np.ndarray) -> float:
    """The variance of the means of `values` over the deciles of `field`."""
    decile = np.searchsorted(np.quantile(field, np.linspace(0.1, 0.9, 9)), field)
    return float((np.bincount(decile, values) / np.bincount(decile).clip(1))[decile].var())
