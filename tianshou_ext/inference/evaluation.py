"""Scoring a policy on seeded episodes."""

import contextlib
import dataclasses
import functools
import os
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

import gymnasium as gym
import numpy as np

from tianshou_ext.algorithms.base.policy import BasePolicy
from tianshou_ext.collect.episodes import BatchedPolicy, Cut, Episode, play_episodes
from tianshou_ext.collect.stepping import Stepper, stepper_for
from tianshou_ext.engine import seeding
from tianshou_ext.engine.global_rng import OwnGenerators
from tianshou_ext.engine.process import torch_threads
from tianshou_ext.envs.logged import last_values, summed_up
from tianshou_ext.envs.make import EnvSource, takes_keywords
from tianshou_ext.envs.several.opponents import plays
from tianshou_ext.envs.several.seats import OUTCOME, SEAT, seat_partners
from tianshou_ext.envs.several.teams import WithOpponents
from tianshou_ext.envs.vector.native import NativeEnvs
from tianshou_ext.envs.wrappers import layers
from tianshou_ext.errors import UsageError, unknown
from tianshou_ext.inference.agent import Agent, load_opponent
from tianshou_ext.inference.intervals import mean_interval
from tianshou_ext.logs.learnt import names_logs
from tianshou_ext.plan.plan import Plan
from tianshou_ext.plan.run import RunSettings
from tianshou_ext.prepare.adapting import interface_of
from tianshou_ext.prepare.environment import Envs, check_distinct, local_envs, open_evaluation_envs
from tianshou_ext.prepare.opponents import Opponents
from tianshou_ext.prepare.resets import rewinds_when_seeded
from tianshou_ext.settings.declared import Values
from tianshou_ext.settings.limits import Limits, excess, total_of
from tianshou_ext.settings.own import SELF, Code
from tianshou_ext.settings.references import find
from tianshou_ext.spaces.by_column import is_by_column
from tianshou_ext.store.config_file import CONFIG, read_config
from tianshou_ext.store.folder import Run, folder_of
from tianshou_ext.store.plans import saved_plan
from tianshou_ext.store.policy_file import SavedPolicy, read_policy

_MAX_EPISODES = 10**7
OUTCOMES = {"wins": 1, "draws": 0, "losses": -1}
DURING_TRAINING, AFTER_TRAINING, VERDICT, CHOOSING, DELIVERING, SAMPLING = range(2**31, 2**31 + 6)
"""Streams of episode seeds. The training envs use the streams from 0 up."""
CHECKING = 2**32
"""The first of the streams that check the limits."""


@dataclass(frozen=True)
class Evaluation:
    """One entry per episode. For several agents, `returns` is their mean."""

    returns: np.ndarray
    lengths: np.ndarray
    agent_returns: dict[str, np.ndarray]
    info: dict[str, np.ndarray] = field(default_factory=dict)
    """Each episode's value of the `log_info` keys, and of `is_success` and `success`.

    NaN where `eval_max_steps` cut an episode before it gave one.
    """
    outcomes: dict[str, dict[str, int]] = field(default_factory=dict)
    """For one policy in a game of several: its `wins`, `draws` and `losses` in each seat."""
    seeds: list[int | None] = field(default_factory=list)
    """What each episode was reset with. None where the env went on from the episode before."""

    @property
    def mean(self) -> float:
        return float(self.returns.mean())

    @property
    def std(self) -> float:
        return float(self.returns.std())

    @property
    def low(self) -> float:
        """With `high`, the 95% interval of the mean. NaN for a single episode."""
        return mean_interval(self.returns)[0]

    @property
    def high(self) -> float:
        return mean_interval(self.returns)[1]


def scored_agents(plan: Plan, agents: list[str]) -> list[str]:
    """The agents whose mean return is the run's score."""
    choice = plan.run.score
    if choice == "mean" or choice.startswith("info/"):
        return agents
    if chosen := [agent for agent in agents if plays(choice, agent, agents)]:
        return chosen
    hint = f"The agents are {', '.join(agents)}." if agents else f"For a value in info, write info/{choice}."
    raise unknown("score", choice, ["mean", *agents], hint)


def scores_of(result: Evaluation, plan: Plan) -> np.ndarray:
    """Each episode's, by the run's `score`."""
    if plan.run.score.startswith("info/"):
        if np.isnan(scores := result.info[plan.run.score.removeprefix("info/")]).any():
            raise UsageError(
                f"An episode did not give {plan.run.score}. If it was cut at eval_max_steps, raise that limit."
            )
        return scores
    agents = scored_agents(plan, list(result.agent_returns))
    return np.mean([result.agent_returns[agent] for agent in agents], 0) if agents else result.returns


def score_of(result: Evaluation, plan: Plan) -> float:
    return float(scores_of(result, plan).mean())


def costs_of(result: Evaluation, limits: Limits) -> dict[str, np.ndarray]:
    """Each episode's sum of each limited key."""
    return {key: result.info[total_of(key)] for key in limits}


def excess_of(limits: Limits, *results: Evaluation) -> float:
    """Of the mean costs in equally many episodes of each."""
    costs = [costs_of(result, limits) for result in results]
    return excess({key: float(np.mean([own[key] for own in costs])) for key in limits}, limits)


def episode_seeds(stream: tuple[int, int], episodes: int, seeded: int | None = None) -> list[int | None]:
    """Those after the first `seeded` are None."""
    drawn = (np.random.SeedSequence(stream).generate_state(episodes) >> 1).tolist()
    return [seed if seeded is None or i < seeded else None for i, seed in enumerate(drawn)]


def check_episodes(episodes: int, seed: int) -> None:
    if (
        not all(isinstance(x, int | np.integer) for x in (episodes, seed))
        or not 1 <= episodes <= _MAX_EPISODES
        or seed < 0
    ):
        raise UsageError(
            f"episodes must be from 1 to {_MAX_EPISODES:,} and seed at least 0, not {episodes!r} and {seed!r}."
        )


def walks_through_data(plan: Plan, envs: Envs, every_copy: bool = False) -> bool:
    """Then only one copy plays, and only its first episode is seeded, or all would be the same records.

    Finding out takes some resets. With `every_copy` all get them, and so stay at the same place in their data.
    """
    if plan.run.seed_episodes or isinstance(envs, NativeEnvs):
        return False
    found = [rewinds_when_seeded(cast(gym.Env, env)) for env in local_envs(envs)[: None if every_copy else 1]]
    return found[0]


@dataclass
class Match:
    """Episodes of one policy. Each env is seeded from `seed` = (number, stream), so the result is repeatable."""

    policy: BasePolicy
    envs: Stepper
    plan: Plan
    agents: list[str]
    seed: tuple[int, int]
    on_step: Callable[[], None] = lambda: None
    explores: bool = False
    cut: Cut | None = None
    """In place of `eval_max_steps`."""

    def play(self, episodes: int, seeded: int | None) -> Evaluation:
        """Only the first `seeded` episodes are reset with a seed, or with None all."""
        run = self.plan.run
        players = BatchedPolicy(self.policy, self.explores)
        self.policy.eval_rng = seeding.generator(self.seed[0], seeding.EVALUATING)
        played = play_episodes(
            players, self.envs, episode_seeds(self.seed, episodes, seeded), self.cut or run.eval_max_steps, self.on_step
        )
        return evaluation_of(played, self.agents, run)


def evaluation_of(episodes: Sequence[Episode], agents: Sequence[str], run: RunSettings) -> Evaluation:
    per_agent = np.array([episode.info["agent_returns"] for episode in episodes]).T if agents else ()
    logged = [last_values(episode.info, run.info_keys, episode.cut) for episode in episodes]
    for key, (name, _) in summed_up(run.info_keys).items():
        if name not in run.limits and not any(key in episode.info for episode in episodes):
            warnings.warn(f"{key} is to be logged, but no step of these episodes gave info[{name!r}].", stacklevel=2)
    keys = dict.fromkeys(key for values in logged for key in values)
    ends = Counter((episode.info[SEAT], episode.info[OUTCOME]) for episode in episodes if OUTCOME in episode.info)
    return Evaluation(
        np.array([episode.total for episode in episodes]),
        np.array([episode.length for episode in episodes]),
        dict(zip(agents, per_agent, strict=True)),
        {key: np.array([values.get(key, 0.0) for values in logged]) for key in keys},
        {seat: {name: ends[seat, sign] for name, sign in OUTCOMES.items()} for seat, _ in sorted(ends)},
        [episode.seed for episode in episodes],
    )


def evaluation_plan(path: str | os.PathLike, again: Values) -> Plan:
    """The run's on its held-out env, with what the caller gives in their place. `log_info` adds to the run's."""
    path = folder_of(path)
    plan = saved_plan(Run(path), **again | {"log_info": None}, held_out=True)
    more = plan.run.converted({"log_info": again.get("log_info") or ()})["log_info"]
    plan = plan.with_run(log_info=tuple(dict.fromkeys([*plan.run.log_info, *more])))
    with contextlib.suppress(UsageError):  # Whoever plays a missing or damaged policy says so.
        if is_by_column((interface := read_policy(path)["interface"]).observation_space):
            plan = dataclasses.replace(plan, trained_on=interface)
    trained = read_config(Path(path, CONFIG)).get("opponents")
    given = plan.run.opponents
    if isinstance(trained, dict) and again.get("opponents") is not None:
        # Seats that the run never played keep their opponent, or get the one given.
        return (
            dataclasses.replace(plan, kept_opponents=trained)
            if isinstance(given, dict)
            else plan.with_run(opponents=dict.fromkeys(trained, given))
        )
    return plan


def refuse_only_simulating(path: str | os.PathLike) -> None:
    """A score in the simulator that an agent was trained in would pass for a real one."""
    config = read_config(Run(folder_of(path)).path / CONFIG)
    if names_logs(config.get("env")) and config.get("eval_env") == "none":
        raise UsageError(f"{path} learnt from logs, so give a real env as env. Its verdict has the logs' estimate.")


def replay_run(
    path: str | os.PathLike,
    episodes: int,
    seed: int,
    best: bool,
    again: Values,
    deterministic: bool | None = None,
    watch: Callable[[Envs], None] | None = None,
) -> Evaluation:
    """Play a saved policy. With `watch`, one rendering env plays, and is shown to it before each step."""
    check_episodes(episodes, seed)
    plan = evaluation_plan(path, again)
    stream = (seed, AFTER_TRAINING)
    saved = SavedPolicy.read(path, best, encoder=find(plan.values()["encoder"], "encoder"))
    plan = dataclasses.replace(plan, trained_on=saved.interface)
    if deterministic is not None:
        saved.policy.deterministic_eval = deterministic
    drawing = {"render_mode": "rgb_array"}
    if not (watch and takes_keywords(plan.env, plan.run.env_kwargs | drawing)):
        drawing = {}
    most = 1 if watch else max(1, min(episodes, plan.run.eval_envs))
    with (
        OwnGenerators(seed % 2**32),
        torch_threads(1),
        contextlib.closing(
            open_evaluation_envs(
                plan,
                Opponents(
                    functools.partial(load_opponent, encoder=plan.values()["encoder"]),
                    True,
                    tuple(saved.interface.agents),
                ),
                most,
                stream,
                drawing,
                at_once=1 if watch else episodes,
            )
        ) as envs,
    ):
        check_distinct(envs)
        saved.interface.check_same(interface_of(plan, local_envs(envs)[0]))
        if plan.run.cooperative or again.get("opponents") == SELF:
            seat_partners(local_envs(envs), Agent(saved))
        match = Match(saved.policy, stepper_for(envs), plan, saved.interface.agents, stream)
        match.explores = deterministic is False
        match.on_step = lambda: watch(envs) if watch else None
        if walks := walks_through_data(plan, envs):
            match.envs.count = 1  # Each copy would play the same records.
        goes_on = walks or (plan.run.eval_envs == 1 and not plan.run.seed_episodes)
        result = match.play(episodes, match.envs.count if goes_on else None)
        inner = layers(local_envs(envs)[0])
        replaced = {str(agent) for layer in inner if isinstance(layer, WithOpponents) for agent in layer.players}
    own = [returns for agent, returns in result.agent_returns.items() if agent not in replaced]
    if result.agent_returns and not own:
        raise UsageError("opponents replaces every agent that the run trained.")
    return dataclasses.replace(result, returns=np.mean(own, 0)) if len(own) < len(result.agent_returns) else result


def evaluate(
    path: str | os.PathLike,
    *,
    episodes: int = 100,
    seed: int = 0,
    best: bool = False,
    env: EnvSource | None = None,
    deterministic: bool | None = None,
    encoder: Code | None = None,
    wrappers: Sequence[object] | None = None,
    opponents: object = None,
    env_kwargs: Mapping[str, object] | None = None,
    log_info: Sequence[str] = (),
) -> Evaluation:
    """Score the policy that a run delivers, or its best, or a policy file in its folder, on fresh episodes.

    With `deterministic=False` it acts as in training. None follows the run's `deterministic_eval`.
    `env_kwargs` go over the run's own, and `log_info` adds to the run's keys.
    """
    if env is None:
        refuse_only_simulating(path)
    return replay_run(
        path,
        episodes,
        seed,
        best,
        {
            "env": env,
            "encoder": encoder,
            "wrappers": wrappers,
            "opponents": opponents,
            "env_kwargs": env_kwargs,
            "log_info": log_info,
        },
        deterministic,
    )
