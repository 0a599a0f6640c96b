"""Every feature of a run, and cases in which each pair of them occurs. A new feature joins `FEATURES`."""

import functools
import random
import warnings
from typing import ClassVar

import gymnasium as gym
import numpy as np
import torch
from allpairspy import AllPairs
from gymnasium import spaces
from helpers import quick_settings
from pettingzoo import ParallelEnv
from pettingzoo.utils.conversions import parallel_to_aec
from torch import nn

import tianshou_ext as tx
from tianshou_ext.tree import leaves, map_nested

FEATURES = {
    "algorithm": ["dqn", "ppo", "redq", "rnn-sac", "recurrent-ppo", "maddpg", "mappo"],
    "players": ["alone", "opponents", "self-play"],
    "actions": ["discrete", "box", "dict"],
    "observations": ["box", "dict", "image", "goals"],
    "vector": ["inline", "subprocess", "native", "batched"],
    "masks": [False, True],
    "encoder": [False, True],
    "demonstrations": [False, True],
    "start_from": [False, "run", "rule"],
    "param_noise": [False, True],
    "prioritized": [False, True],
    "patience": [False, True],
    "score": [False, True],
    "baseline": [False, True],
    "late_pay": [False, True],
    "sweep": [False, True],
    "limits": [False, True],
    "novelty": [False, True],
    "hindsight": [False, True],
    "waves": [False, True],
    "optimism": [False, True],
    "held_out": [False, True],
    "finite_horizon": [False, True],
    "critic_only": [False, True],
    "remove_outside_noise": [False, True],
}
VECTORS = ("native", "batched")
TEAMS, ON_POLICY = ("maddpg", "mappo"), ("ppo", "recurrent-ppo", "mappo")
REFUSED = [
    # (two features, words of the refusal that name both)
    *(
        ({"algorithm": "dqn", "actions": "box"}, "DQN.*Box"),
        ({"algorithm": "redq", "actions": "discrete"}, "REDQ.*Discrete"),
    ),
    ({"actions": "box", "masks": True}, "action_mask.*continuous"),
    ({"algorithm": "redq", "masks": True}, "action_mask.*continuous"),
    *(({"algorithm": a, "param_noise": True}, f"{a}.*param_noise") for a in FEATURES["algorithm"][1:]),
    *(({"algorithm": a, "prioritized": True}, f"{a}.*prioritized") for a in ON_POLICY),
    *(({"algorithm": a, "vector": v}, f"{a}.*vector env") for a in TEAMS for v in VECTORS),
    *(({"algorithm": a, "players": "self-play"}, f"{a}.*turn-based") for a in TEAMS),
    *(({"players": p, "vector": v}, "opponents.*vector env") for p in ("opponents", "self-play") for v in VECTORS),
    ({"vector": "batched", "hindsight": True}, "hindsight.*goals"),
    *(({"observations": o, "critic_only": True}, "critic_only") for o in ("box", "image", "goals")),
    ({"players": "self-play", "limits": True}, "limits.*self-play"),
    *(({"algorithm": a, "hindsight": True}, f"{a}.*hindsight") for a in ("rnn-sac", "maddpg", *ON_POLICY)),
    *(({"observations": o, "hindsight": True}, "hindsight.*goals") for o in ("box", "dict", "image")),
    *(({"players": p, "hindsight": True}, "hindsight.*goals") for p in ("opponents", "self-play")),
    *(({"algorithm": a, "waves": True}, f"{a}.*waves") for a in TEAMS),
    ({"hindsight": True, "remove_outside_noise": True}, "hindsight.*remove_outside_noise"),
    ({"encoder": True, "waves": True}, "waves.*encoder"),
    *(({"algorithm": a, "optimism": True}, f"{a}.*optimism") for a in FEATURES["algorithm"] if a != "redq"),
]
IMPOSSIBLE = [
    # No algorithm has both, which `REFUSED` covers.
    {"actions": "box", "param_noise": True},
    *({"optimism": True} | other for other in ({"actions": "discrete"}, {"masks": True}, {"param_noise": True})),
    {"critic_only": True, "hindsight": True},  # The one needs the observations "dict" here, and the other "goals".
    {"late_pay": True, "hindsight": True},  # A goal's reward comes at its step, so it is never late.
]


def allowed(case):
    pairs = [*(pair for pair, _ in REFUSED), *IMPOSSIBLE]
    return not any(all(key in case and case[key] == value for key, value in pair.items()) for pair in pairs)


def pairs_in(case):
    return {(a, case[a], b, case[b]) for a in case for b in case if a < b}


def completed(partial):
    """Every case that adds the features which `partial` lacks, plain ones first."""
    if allowed(partial):
        name = next((name for name in FEATURES if name not in partial), None)
        for value in FEATURES.get(name, ()):
            yield from completed(partial | {name: value})
        if name is None:
            yield partial


@functools.cache
def cases():
    """AllPairs stops once a constraint makes its search hard, so the pairs that it left get cases of their own."""
    chosen = AllPairs(list(FEATURES.values()), filter_func=lambda row: allowed(dict(zip(FEATURES, row, strict=False))))
    found = [dict(zip(FEATURES, row, strict=True)) for row in chosen]
    wanted = [{a: x, b: y} for a in FEATURES for b in FEATURES if a < b for x in FEATURES[a] for y in FEATURES[b]]
    while left := [p for p in wanted if allowed(p) and not any(pairs_in(p) <= pairs_in(case) for case in found)]:
        case = {}
        for pair in left:
            if all(case.get(key, value) == value for key, value in pair.items()) and any(completed(case | pair)):
                case |= pair
        found.append(next(completed(case)))
        wanted = left
    return [{name: case[name] for name in FEATURES} for case in found]


def spaces_of(case):
    seen = {
        "box": spaces.Box(-5, 5, (2,), np.float64),
        "dict": spaces.Dict(level=spaces.Box(-5, 5, (2,)), mode=spaces.Discrete(3)),
        "image": spaces.Box(0, 255, (6, 6, 2), np.uint8),
        "goals": spaces.Dict(dict.fromkeys(("achieved_goal", "desired_goal"), spaces.Box(-5, 5, (2,)))),
    }[case["observations"]]
    parts = [spaces.Box(-2, 3, (1,))] * 2 if case["algorithm"] == "redq" else [spaces.Discrete(3), spaces.Discrete(2)]
    parts = parts[:1] if case["algorithm"] == "dqn" and case["masks"] else parts
    taken = {
        "discrete": spaces.Discrete(3),
        "box": spaces.Box(-2, 3, (2,)),
        "dict": spaces.Dict(list(zip("ab", parts, strict=False))),
    }
    return seen, taken[case["actions"]]


def first_value(action):
    return float(np.ravel(action["a"] if isinstance(action, dict) else action)[0])


def rule(obs, info, space):
    """The first legal action."""
    mask = info.get("action_mask")
    mask = mask["a"] if isinstance(mask, dict) else mask
    parts = space.spaces if isinstance(space, spaces.Dict) else {"a": space}
    action = {key: part.low if isinstance(part, spaces.Box) else 0 for key, part in parts.items()}
    action["a"] = action["a"] if mask is None else int(np.argmax(mask))
    return action if isinstance(space, spaces.Dict) else action["a"]


class Task(gym.Env):
    def __init__(self, case):
        self.case, (self.observation_space, self.action_space) = case, spaces_of(case)
        self.length = 16 if case["late_pay"] else 5
        if case["hindsight"] and case["observations"] == "goals":
            self.compute_reward = lambda achieved, desired, info: -1.0 * (abs(achieved - desired).max(-1) > 3)

    def draw_mask(self):
        return self.np_random.permutation([1, 1, 0]).astype(np.int8)

    def earn(self, action):
        return first_value(action) + self.np_random.random()

    def look(self):
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.legal, info = self.draw_mask(), {"cost": float(self.t % 3)}
        if self.case["masks"]:
            is_dict = isinstance(self.action_space, spaces.Dict)
            masks = {"a": self.legal, "b": np.ones(2, np.int8)}
            info["action_mask"] = {key: masks[key] for key in self.action_space} if is_dict else self.legal
        return self.observation_space.sample(), info

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.owed = 0, 0.0
        return self.look()

    def step(self, action):
        assert not self.case["masks"] or self.legal[int(first_value(action))]
        reward, self.t = self.earn(action), self.t + 1
        over = self.t == self.length
        self.owed += reward
        obs, info = self.look()
        if hasattr(self, "compute_reward"):
            reward = self.compute_reward(obs["achieved_goal"], obs["desired_goal"], info)
        return obs, self.owed * over if self.case["late_pay"] else reward, False, over, info


class Cue(Task):
    """One step, which costs 1 unless the action is high just when the cue is. Late pay sums 16 such steps."""

    def __init__(self, case):
        super().__init__(case)
        self.length, self.was_high = 16 if case["late_pay"] else 1, False

    def look(self):
        obs, info = super().look()
        self.cue = self.cue if self.t else bool(self.np_random.integers(2))
        level, kind = np.float32([4 * self.cue - 2, 0]), self.case["observations"]
        if kind == "goals":
            obs = {"achieved_goal": np.float32([4 * self.was_high - 2, 0]) * (self.t > 0), "desired_goal": level}
        else:
            obs = (
                obs | {"level": level}
                if kind == "dict"
                else obs // 4 + np.uint8(150 * self.cue)
                if kind == "image"
                else level
            )
        return obs, info | {"cost": 0.1}

    def draw_mask(self):
        return np.int8([1, *self.np_random.permutation([0, 1])])

    def earn(self, action):
        self.was_high = first_value(action) > 0.5
        return -1.0 * (self.was_high != self.cue)


class Table(ParallelEnv):
    """Two agents with a task each."""

    metadata: ClassVar = {"name": "table"}
    possible_agents: ClassVar = ["p_0", "p_1"]
    render_mode = None

    def __init__(self, case, task):
        self.own, self.other = task(case), task(case)

    def observation_space(self, agent):
        return self.own.observation_space

    def action_space(self, agent):
        return self.own.action_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        starts = self.own.reset(seed=seed), self.other.reset(seed=seed and seed + 1)
        return tuple(dict(zip(self.agents, part, strict=True)) for part in zip(*starts, strict=True))

    def step(self, actions):
        steps = self.own.step(actions["p_0"]), self.other.step(actions["p_1"])
        self.agents = [] if steps[0][3] else self.agents
        return tuple(dict(zip(self.possible_agents, part, strict=True)) for part in zip(*steps, strict=True))


class Tensors:
    """Two tasks as a simulator that takes and gives tensors."""

    num_envs = 2

    def __init__(self, case, task):
        self.envs = envs = gym.vector.SyncVectorEnv([functools.partial(task, case)] * 2, autoreset_mode="NextStep")
        self.metadata = {"autoreset_mode": envs.autoreset_mode}
        self.single_observation_space = envs.single_observation_space
        self.single_action_space = envs.single_action_space

    def reset(self, seed=None):
        return map_nested(torch.as_tensor, self.envs.reset(seed=seed))

    def step(self, actions):
        return map_nested(torch.as_tensor, self.envs.step(map_nested(torch.Tensor.numpy, actions)))


def make(case, task=Task, part="training"):
    assert part == "training" or case["held_out"]
    if case["vector"] == "batched":
        return Tensors(case, task)
    if case["vector"] == "native":
        return gym.vector.SyncVectorEnv([functools.partial(task, case)] * 2)
    if case["players"] == "self-play":
        game = parallel_to_aec(Table(case, task))
        game.metadata = {"name": "game"}
        return game
    return Table(case, task) if case["players"] == "opponents" or case["algorithm"] in TEAMS else task(case)


def episode(case, task):
    env, space = task(case), spaces_of(case)[1]
    (obs, info), steps = env.reset(seed=0), []
    observations, infos = [obs], [info]
    while not (steps and steps[-1][3]):
        obs, *result, info = env.step(action := rule(obs, info, space))
        observations.append(obs), infos.append(info), steps.append((action, *result))
    actions, rewards, terminations, truncations = map(list, zip(*steps, strict=True))
    own = {"observations": observations, "actions": actions, "rewards": rewards, "infos": infos}
    if case["algorithm"] in TEAMS:
        agents = ["p_0"] if case["players"] == "opponents" else Table.possible_agents
        own = {name: dict.fromkeys(agents, values) for name, values in own.items()}
    return own | {"terminations": terminations, "truncations": truncations}


class Encoder(nn.Module):
    def __init__(self, space):
        super().__init__()
        parts = space.values() if isinstance(space, spaces.Dict) else [space]
        self.layer, self.fixed = nn.Linear(sum(int(np.prod(part.shape)) for part in parts), 4), torch.randn(4, 4)

    def forward(self, obs):
        rows = torch.cat(
            [part.reshape(part.shape[0], -1) / (100 if part.dtype == torch.uint8 else 1) for part in leaves(obs)], 1
        )
        return self.layer(rows).tanh() @ self.fixed


def settings_of(case, task=Task):
    settings = {
        key: True
        for key in ("param_noise", "prioritized", "optimism", "finite_horizon", "remove_outside_noise")
        if case[key]
    }
    settings |= {"eval_env_kwargs": {"part": "test"}} if case["held_out"] else {}
    settings |= {"vector_env": "subprocess"} if case["vector"] == "subprocess" else {}
    settings |= {"opponents": {"p_1": "random"}} if case["players"] == "opponents" else {}
    settings |= {"opponents": "self"} if case["players"] == "self-play" else {}
    settings |= {"encoder": Encoder} if case["encoder"] else {}
    settings |= {"demonstrations": [episode(case, task)]} if case["demonstrations"] else {}
    settings |= {"critic_only": ["mode"]} if case["critic_only"] else {}
    settings |= {"waves": 3} if case["waves"] else {}
    settings |= {"patience": 50} if case["patience"] else {}
    settings |= {"score": "info/cost:sum", "log_info": ["cost"]} if case["score"] else {}
    settings |= {"limits": {"cost": 2}} if case["limits"] else {}
    settings |= {key: 0.5 for key in ("novelty", "hindsight") if case[key]}
    own = functools.partial(rule, space=spaces_of(case)[1])
    own = {"p": own} if case["algorithm"] in TEAMS else own
    settings |= {"baseline": own, "verdict_episodes": 3} if case["baseline"] else {}
    settings |= {"start_from": own, "copy_steps": 24, "verdict_episodes": 3} if case["start_from"] == "rule" else {}
    return settings | ({"steps": 384, "eval_every": 192} if case["late_pay"] else {"steps": 96})


def name_of(case):
    return "-".join(key if value is True else value for key, value in case.items() if value)


def inline_cases(count=None):
    """All that need no subprocess, or a seeded sample of them."""
    inline = [case for case in cases() if case["vector"] != "subprocess"]
    return inline if count is None else random.Random(0).sample(inline, count)


def train_and_resume(case, device):
    """With graphs on that device, and then for some more steps on the CPU."""
    algorithm, env = case["algorithm"], functools.partial(make, case)
    settings = quick_settings(algorithm) | settings_of(case) | {"device": device, "compile": True}
    again = {key: settings[key] for key in ("encoder", "opponents", "baseline") if key in settings}
    if case["start_from"] == "run":
        settings["start_from"] = tx.train(algorithm, env, **settings | {"steps": 48, "seed": 1})
    warnings.filterwarnings("error", ".*(verdict failed|hindsight is off|compile is on)")
    run = tx.train(algorithm, env, **settings)
    (run.path / "config.toml").write_text(
        (run.path / "config.toml").read_text().replace("compile = true", "compile = false")
    )
    rule = {"start_from": settings["start_from"]} if case["start_from"] == "rule" else {}
    steps = settings["steps"] + 48
    assert tx.resume(run, steps, env, device="cpu", **again, **rule).metrics()["step"][-1] >= steps
