"""Scoring a policy on seeded episodes."""

import contextlib
import dataclasses
import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from tianshou_ext.algorithms.base.policy import BasePolicy
from tianshou_ext.collect.episodes import Episode, PolicyLineup, play_episodes
from tianshou_ext.collect.stepping import Stepper, stepper_for
from tianshou_ext.engine import seeding
from tianshou_ext.engine.global_rng import OwnGenerators
from tianshou_ext.engine.process import torch_threads
from tianshou_ext.envs.make import EnvSource, takes_keywords
from tianshou_ext.envs.results import SUCCESS, last_values
from tianshou_ext.envs.several.opponents import plays
from tianshou_ext.envs.several.seats import OUTCOME, SEAT
from tianshou_ext.envs.several.teams import WithOpponents
from tianshou_ext.envs.wrappers import layers
from tianshou_ext.errors import UsageError, unknown
from tianshou_ext.inference.agent import load
from tianshou_ext.plan.environment import Envs, check_distinct, interface_of, local_envs, open_evaluation_envs
from tianshou_ext.plan.plan import Plan
from tianshou_ext.plan.seating import Seating
from tianshou_ext.settings.declared import Values
from tianshou_ext.settings.own import Code
from tianshou_ext.settings.references import find
from tianshou_ext.store.config_file import read_config
from tianshou_ext.store.folder import CONFIG, Run, saved_plan
from tianshou_ext.store.policy_file import SavedPolicy

_MAX_EPISODES = 10**7
OUTCOMES = {"wins": 1, "draws": 0, "losses": -1}
DURING_TRAINING, AFTER_TRAINING = 2**31, 2**31 + 1
"""Streams of episode seeds. The training envs use the streams from 0 up."""


@dataclass(frozen=True)
class Evaluation:
    """One entry per episode. For several agents, `returns` is their mean."""

    returns: np.ndarray
    lengths: np.ndarray
    agent_returns: dict[str, np.ndarray]
    info: dict[str, np.ndarray] = field(default_factory=dict)
    """The values at each episode's last step of the run's `log_info` keys, and of `is_success`.

    NaN where `eval_max_steps` cut an episode before it gave one.
    """
    outcomes: dict[str, dict[str, int]] = field(default_factory=dict)
    """For one policy in a game of several: its `wins`, `draws` and `losses` in each seat."""

    @property
    def mean(self) -> float:
        return float(self.returns.mean())

    @property
    def std(self) -> float:
        return float(self.returns.std())


def scored_agents(plan: Plan, agents: list[str]) -> list[str]:
    """The agents whose mean return is the run's score."""
    choice = plan.run.score
    if choice == "mean" or choice.startswith("info/"):
        return agents
    if chosen := [agent for agent in agents if plays(choice, agent, agents)]:
        return chosen
    hint = f"The agents are {', '.join(agents)}." if agents else f"For a value in info, write info/{choice}."
    raise unknown("score", choice, ["mean", *agents], hint)


def score_of(result: Evaluation, plan: Plan) -> float:
    if plan.run.score.startswith("info/"):
        if np.isnan(score := result.info[plan.run.score.removeprefix("info/")].mean()):
            raise UsageError(f"An episode was cut at eval_max_steps before it gave {plan.run.score}. Raise that limit.")
        return float(score)
    agents = scored_agents(plan, list(result.agent_returns))
    return float(np.mean([result.agent_returns[agent] for agent in agents])) if agents else result.mean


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
    seeds_envs: bool = True

    def play(self, episodes: int) -> Evaluation:
        run, drawn = self.plan.run, (np.random.SeedSequence(self.seed).generate_state(episodes) >> 1).tolist()
        seeded = episodes if run.seed_episodes else self.envs.count * self.seeds_envs
        self.policy.eval_rng = seeding.generator(self.seed[0], seeding.EVALUATING)
        seeds = [seed if i < seeded else None for i, seed in enumerate(drawn)]
        lineup = PolicyLineup(self.policy, self.explores)
        return evaluation_of(
            play_episodes(lineup, self.envs, seeds, run.eval_max_steps, self.on_step), self.agents, run.info_keys
        )


def evaluation_of(episodes: Sequence[Episode], agents: Sequence[str], info_keys: Sequence[str]) -> Evaluation:
    per_agent = np.array([episode.info["agent_returns"] for episode in episodes]).T if agents else ()
    logged = [
        dict.fromkeys(set(info_keys) - {SUCCESS}, np.nan)
        | last_values(
            episode.info, [key for key in info_keys if key in episode.info or key == SUCCESS or not episode.cut]
        )
        for episode in episodes
    ]
    keys = dict.fromkeys(key for values in logged for key in values)
    ends = Counter((episode.info[SEAT], episode.info[OUTCOME]) for episode in episodes if OUTCOME in episode.info)
    return Evaluation(
        np.array([episode.total for episode in episodes]),
        np.array([episode.length for episode in episodes]),
        dict(zip(agents, per_agent, strict=True)),
        {key: np.array([values.get(key, 0.0) for values in logged]) for key in keys},
        {seat: {name: ends[seat, sign] for name, sign in OUTCOMES.items()} for seat, _ in sorted(ends)},
    )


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
    if not 1 <= episodes <= _MAX_EPISODES or seed < 0:
        raise UsageError(
            f"episodes must be from 1 to {_MAX_EPISODES:,} and seed at least 0, not {episodes} and {seed}."
        )
    plan, stream = saved_plan(Run(path), **again), (seed, AFTER_TRAINING)
    trained = read_config(Path(path, CONFIG)).get("opponents")
    if isinstance(trained, dict):  # Seats that the run never played keep their opponent, or get the one given.
        given = (
            plan.run.opponents if isinstance(plan.run.opponents, dict) else dict.fromkeys(trained, plan.run.opponents)
        )
        kept = {key: who for key, who in trained.items() if not key.startswith(tuple(given))}
        plan = plan.with_run(opponents=kept | given)
    saved = SavedPolicy.read(path, best, encoder=find(plan.values()["encoder"], "encoder"))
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
            open_evaluation_envs(plan, Seating(load, True, tuple(saved.interface.agents)), most, stream, drawing)
        ) as envs,
    ):
        check_distinct(envs)
        saved.interface.check_same(interface_of(plan, local_envs(envs)[0]))
        match = Match(saved.policy, stepper_for(envs), plan, saved.interface.agents, stream)
        match.explores, match.on_step = deterministic is False, lambda: watch(envs) if watch else None
        result, inner = match.play(episodes), layers(local_envs(envs)[0])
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
) -> Evaluation:
    """Score a run's final or best policy on episodes that neither trained nor selected it.

    With `deterministic=False` it acts as in training. None follows the run's `deterministic_eval`.
    """
    return replay_run(
        path,
        episodes,
        seed,
        best,
        {"env": env, "encoder": encoder, "wrappers": wrappers, "opponents": opponents},
        deterministic,
    )
