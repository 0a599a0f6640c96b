"""What logs alone say of an agent. It plays in a second simulator, fitted to episodes that training never saw."""

import dataclasses
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import numpy as np
import scipy
import torch
from torch import Tensor

from tianshou_ext.engine.process import torch_threads
from tianshou_ext.inference.evaluation import VERDICT
from tianshou_ext.judging.play.players import Trained, batched_players, found_player
from tianshou_ext.judging.play.words import number, with_interval
from tianshou_ext.logs.dynamics import MEMBERS
from tianshou_ext.logs.learnt import LearntEnv
from tianshou_ext.logs.simulator import LearntSimulator, Row, by_column, side_by_side
from tianshou_ext.plan.interface import Interface
from tianshou_ext.plan.plan import Plan
from tianshou_ext.settings.limits import excess
from tianshou_ext.spaces.observations import unbatched
from tianshou_ext.store.folder import COPY, FINAL
from tianshou_ext.store.policy_file import read_policy
from tianshou_ext.store.verdict_file import Difference, Finding, Verdict

_STEPS_PER_MEMBER = 10_000
_EPISODES_PER_MEMBER = (20, 200)
_BOUND = 0.975
_LIKELY = 0.8
"""One-sided chances: of each end of an estimate, and of a gain that is worth leaving the copy of the logs for."""
_MOST_UNSUPPORTED = 0.25
_NO_DIFFERENCE = Difference(math.nan, math.nan, math.nan)
_ONLY_REAL = "Only the real thing can give a verdict."
_WHAT_TO_LOG = (
    "The logged actions follow from the observations, so nothing shows what another action would have done. "
    "Log some episodes in which the action gets small random changes, of about a tenth of its range."
)
Act = Callable[[Row, Tensor], Row]


@dataclasses.dataclass(frozen=True)
class _Played:
    """By member of the second simulator, the mean over its episodes."""

    returns: np.ndarray
    costs: dict[str, np.ndarray]
    penalty: float
    """What training would have charged an episode for actions that the logs do not support."""
    unsupported: float
    """The share of such actions."""
    return_std: float


class _Trial:
    """Every player meets the same starts and the same noise."""

    def __init__(self, env: LearntEnv, plan: Plan) -> None:
        self.env = env
        self.plan = plan
        self.interface = Interface(env.logs.observation_space, env.logs.action_space)
        self.seed = int(np.random.SeedSequence((plan.run.seed, VERDICT)).generate_state(1)[0])
        self.count = MEMBERS * int(np.clip(_STEPS_PER_MEMBER // env.logs.episode_length, *_EPISODES_PER_MEMBER))
        generator = torch.Generator().manual_seed(self.seed + 1)

        def as_logged(obs: Row, reward: Tensor) -> Row:
            sampled = env.behaviour.sample(side_by_side(env.logs.observation_space, obs), generator)
            return by_column(env.logs.action_space, sampled)

        self.logged = self._played(as_logged)
        chance = 2 * self.logged.return_std / math.sqrt(env.held_out.episodes)
        self.bias = max(abs(self.logged.returns.mean() - env.held_out.mean_return()) - chance, 0.0)
        """How far the simulator misses the logs' own return, beyond what chance explains."""

    def play(self, who: object, name: str) -> _Played:
        player = found_player(who, name, self.interface, self.plan.values()["encoder"])
        if isinstance(player, Trained):
            return self._played(player.agent.act_batch)
        players = batched_players(player, name, self.interface, self.count, True, self.seed, {name})
        ids = np.arange(self.count)
        players.reset(ids.tolist(), ids.tolist())

        def act(obs: Row, reward: Tensor) -> Row:
            rows = unbatched({key: own.numpy() for key, own in obs.items()}, self.interface.observation_space, "obs")
            actions = players.act(ids, cast(Any, rows), reward.numpy(), [{}] * self.count)
            return {key: torch.tensor([float(row[key]) for row in actions], dtype=torch.float64) for key in actions[0]}

        return self._played(act)

    @torch.no_grad()
    def _played(self, act: Act) -> _Played:
        logs = self.env.held_out
        simulator = LearntSimulator(logs, self.env.second_dynamics, self.env.behaviour, self.count)
        obs = simulator.reset(seed=self.seed)[0]
        reward = torch.zeros(self.count)
        alive = torch.ones(self.count, dtype=torch.bool)
        totals = torch.zeros(self.count, len(logs.cost_names) + 4, dtype=torch.float64)
        while alive.any():
            obs, reward, terminated, truncated, _ = simulator.step(act(obs, reward))
            departure = simulator.action_departure
            totals += alive[:, None] * torch.column_stack([simulator.earned, departure, departure > 0, alive])
            alive &= ~(terminated | truncated)
        returns, *costs, departures, unsupported, steps = totals.reshape(-1, MEMBERS, totals.shape[1]).mean(0).T.numpy()
        return _Played(
            returns,
            dict(zip(logs.cost_names, costs, strict=True)),
            simulator.penalty * departures.mean(),
            unsupported.sum() / steps.sum(),
            float(totals[:, 0].std()),
        )

    def gain(self, ours: _Played, theirs: _Played, chance: float = _BOUND) -> Difference:
        mean, low, high = _between_members(ours.returns - theirs.returns, chance)
        return Difference(mean, low - self.bias - max(ours.penalty - self.logged.penalty, 0), high + self.bias)

    def costs(self, played: _Played) -> dict[str, Difference]:
        """An interval also reaches as far up as the simulator falls short of the logs' own cost."""
        found = {}
        for key in self.plan.run.limits:
            mean, low, high = _between_members(played.costs[key])
            logs = self.env.logs
            real = dataclasses.replace(logs, rewards=logs.costs[:, logs.cost_names.index(key)]).mean_return()
            found[key] = Difference(mean, low, high + max(real - self.logged.costs[key].mean(), 0))
        return found

    def excess(self, played: _Played) -> float:
        return excess({key: own.mean() for key, own in played.costs.items()}, self.plan.run.limits)


def _between_members(values: np.ndarray, chance: float = _BOUND) -> Difference:
    """A prediction interval, with the real thing taken as one more member."""
    mean = float(values.mean())
    reach = float(scipy.special.stdtrit(MEMBERS - 1, chance) * math.sqrt(1 + 1 / MEMBERS) * values.std(ddof=1))
    return Difference(mean, mean - reach, mean + reach)


def _delivered(trial: _Trial, folder: Path, policy: str, chooses: bool) -> tuple[str, _Played, Finding | None]:
    """`policy`, if it comes nearer to the limits than the copy of the logs, or likely earns more. Else the copy."""
    agent = trial.play(str(folder.resolve() / policy), "The agent")
    if policy == COPY or not chooses or not (folder / COPY).exists():
        return policy, agent, None
    copy = trial.play(str(folder.resolve() / COPY), "The copy")
    least = trial.gain(agent, copy, _LIKELY).low
    if (trial.excess(agent), -least) < (trial.excess(copy), 0):
        return policy, agent, None
    gain = with_interval(*trial.gain(agent, copy))
    why = f"Training gained an estimated {gain} over the copy of the logs, which may be nothing"
    why = "Training led further from the limits than the copy of the logs is" if least > 0 else why
    advice = "More episodes, or more varied actions, would show more."
    return COPY, copy, Finding("no_plain_gain", f"{why}. So the run delivers the copy. {advice} {policy} is the other.")


def _of_limits(costs: dict[str, Difference], limits: dict[str, float]) -> tuple[bool | None, str]:
    if not limits:
        return True, ""
    each = "; ".join(
        f"{key} is an estimated {with_interval(*costs[key])}, against {number(limits[key])}" for key in costs
    )
    if all(costs[key].high <= bound for key, bound in limits.items()):
        return True, f" It should keep the limits: {each}."
    if any(costs[key].low > bound for key, bound in limits.items()):
        return False, f" It breaks the limits: {each}."
    return None, f" The logs cannot tell whether it keeps the limits: {each}."


def verdict_from_logs(folder: Path, plan: Plan, policy: str, with_baseline: bool, chooses: bool = True) -> Verdict:
    """`policy` is a file in the folder. If the verdict `chooses`, the copy of the logs may take its place."""
    env = cast(LearntEnv, plan.env)
    against: Any = "baseline" if with_baseline else "logs"
    verdict = Verdict("unknown", against, _NO_DIFFERENCE, "", policy=policy, step=read_policy(folder / FINAL)["step"])
    if not env.varies:
        untold = " The logs cannot tell whether it keeps the limits." if plan.run.limits else ""
        return dataclasses.replace(
            verdict,
            summary=f"The agent copies the logged behaviour, and there is no estimate of it.{untold} {_ONLY_REAL}",
            findings=[Finding("actions_never_vary", _WHAT_TO_LOG)],
            within_limits=None if plan.run.limits else True,
        )
    with torch_threads(1):
        trial = _Trial(env, plan)
        policy, agent, why = _delivered(trial, folder, policy, chooses)
        rival = trial.play(plan.run.baseline, "The baseline") if with_baseline else trial.logged
    within_limits, of_limits = _of_limits(costs := trial.costs(agent), dict(plan.run.limits))
    estimate: Difference | None = trial.gain(agent, rival)
    whom = "your baseline" if with_baseline else "the logged behaviour"
    summary = (
        f"A second simulator estimates its gain over {whom} at {with_interval(*trial.gain(agent, rival))} an episode."
    )
    if (share := max(agent.unsupported, rival.unsupported)) > _MOST_UNSUPPORTED:
        estimate = None
        whose = "the agent's" if share == agent.unsupported else "your baseline's"
        summary = f"There is no estimate, since the logs have nothing like {share:.0%} of {whose} actions."
    return dataclasses.replace(
        verdict,
        summary=f"{summary}{of_limits} {_ONLY_REAL}",
        findings=[why] if why else [],
        within_limits=within_limits,
        costs={"agent": costs} if costs else {},
        policy=policy,
        estimate=estimate,
    )
