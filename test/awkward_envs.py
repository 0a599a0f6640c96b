"""Small envs with the habits of other people's. Each varies `Echo`, whose best return is 3."""

import math
import random
import threading
import time
import types
from pathlib import Path
from typing import ClassVar

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv
from torch import nn

BIT = spaces.Box(0, 1, (1,), np.float32)


class Echo(gym.Env):
    """Shows a bit, and pays 1 for repeating it, three times."""

    observation_space, action_space = BIT, spaces.Discrete(2)

    def show(self):
        return np.float32([self.bit])

    def tell(self):
        return {}

    def answer(self, action):
        return action

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bit, self.left, self.right = int(self.np_random.integers(2)), 3, 0
        return self.show(), self.tell()

    def step(self, action):
        reward = float(self.answer(action) == self.bit)
        self.bit, self.left, self.right = int(self.np_random.integers(2)), self.left - 1, self.right + reward
        return self.show(), reward, self.left == 0, False, self.tell()


def variant(**members):
    return type("Variant", (Echo,), members)


def guarded(legal):
    """An `answer` that fails on an action which `legal` rejects."""

    def answer(self, action):
        assert legal(action), f"illegal action {action}"
        return np.ravel(action[0] if isinstance(action, tuple) else action)[0]

    return answer


class Ledger(Echo):
    """Takes its next record at each reset, and goes back to the first when it is seeded."""

    visited: ClassVar = set()

    def reset(self, *, seed=None, options=None):
        self.record = 0 if seed is not None else self.record + 1
        self.visited.add(self.record)
        return super().reset(seed=seed)


class OwnDice(Echo):
    """Draws from generators of its own, which it keeps two levels down."""

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.model = types.SimpleNamespace(old=np.random.RandomState(seed), python=random.Random(seed))
        return super().reset(seed=seed)

    def show(self):
        return np.float32([(self.model.old.rand() + self.model.python.random()) / 2])


class GlobalDice(Echo):
    def show(self):
        return np.float32([(np.random.rand() + random.random()) / 2])


KEYWORDS = {"env": "test", "at": (1, (2, None)), "costs": {3: [math.inf], "a b": {}}, "tags": {"x"}, "word": "none"}


class Particular(Echo):
    def __init__(self, **keywords):
        assert keywords == KEYWORDS


class Licensed(Echo):
    open_copies = 0

    def __init__(self):
        if Licensed.open_copies:
            raise RuntimeError("no licence is free")
        Licensed.open_copies += 1

    def close(self):
        Licensed.open_copies -= 1


class Hangs(Echo):
    def answer(self, action):
        Path("hung").touch()
        time.sleep(600)


class Graded(Echo):
    """Reports the share of right answers. A curriculum may set `bonus`, which is added to each reward."""

    bonus = 0.0

    def tell(self):
        return {"share": self.right / 3, "is_success": self.right == 3, "lock": threading.Lock()}

    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, reward + self.bonus, *rest


class Doubled(gym.RewardWrapper):
    def __init__(self, env, factors=(2,)):
        super().__init__(env)
        assert isinstance(factors, tuple)
        self.factor = math.prod(factors)

    def reward(self, reward):
        return self.factor * reward


class Features(nn.Sequential):
    """A user's encoder whose modes matter."""

    def __init__(self, space):
        super().__init__(nn.Linear(spaces.flatdim(space), 6), nn.BatchNorm1d(6), nn.Dropout(0.2), nn.Tanh())

    def forward(self, obs):
        return super().forward(obs.float())


class Nim(AECEnv):
    """Two players take 1 or 2 stones in turn, and whoever takes the last wins. Leaving a multiple of 3 wins."""

    metadata: ClassVar = {"name": "nim"}
    possible_agents: ClassVar = ["first", "second"]
    render_mode = None
    VIEW = spaces.Dict({"stones": spaces.Discrete(8), "action_mask": spaces.MultiBinary(2)})

    def __init__(self, piles=(4, 5, 6, 7)):
        self.piles, self.rng = piles, np.random.default_rng()

    def observation_space(self, agent):
        return self.VIEW

    def action_space(self, agent):
        return Echo.action_space

    def observe(self, agent):
        return {"stones": self.stones, "action_mask": np.int8([1, self.stones > 1])}

    def reset(self, seed=None, options=None):
        self.rng = self.rng if seed is None else np.random.default_rng(seed)
        self.agents, self.agent_selection, self.stones = (
            list(self.possible_agents),
            "first",
            self.rng.choice(self.piles),
        )
        self.rewards, self._cumulative_rewards = dict.fromkeys(self.agents, 0), dict.fromkeys(self.agents, 0)
        self.terminations, self.truncations = dict.fromkeys(self.agents, False), dict.fromkeys(self.agents, False)
        self.infos = {agent: {} for agent in self.agents}

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover]:
            return self._was_dead_step(action)
        assert action < self.stones, "illegal action"
        self.stones -= action + 1
        self.agent_selection = "second" if mover == "first" else "first"
        if not self.stones:
            self._cumulative_rewards = {mover: 1, self.agent_selection: -1}
            self.terminations = dict.fromkeys(self.agents, True)


def best_nim_move(obs):
    return max(0, obs["stones"] % 3 - 1)


class Pair(ParallelEnv):
    """One step. Each agent sees a bit of its own, and is paid `pay(own action, own bit, the other's bit)`."""

    metadata: ClassVar = {"name": "pair"}
    render_mode = None

    def __init__(self, pay=lambda action, own, other: action == own, names=("agent_0", "agent_1"), action_space=None):
        self.pay, self.possible_agents, self.actions = pay, list(names), action_space or spaces.Discrete(2)
        self.rng = np.random.default_rng()

    def observation_space(self, agent):
        return BIT

    def action_space(self, agent):
        return self.actions

    def reset(self, seed=None, options=None):
        self.rng, self.agents = self.rng if seed is None else np.random.default_rng(seed), list(self.possible_agents)
        self.bits = self.rng.integers(2, size=len(self.agents))
        self.seen = {agent: np.float32([bit]) for agent, bit in zip(self.agents, self.bits, strict=True)}
        return self.seen, {agent: {} for agent in self.agents}

    def step(self, actions):
        agents, self.agents = self.agents, []
        assert all(self.actions.contains(actions[agent]) for agent in agents), actions
        rewards = {a: float(self.pay(actions[a], self.bits[i], self.bits[i - 1])) for i, a in enumerate(agents)}
        infos = {agent: {"paid": reward} for agent, reward in rewards.items()}
        return self.seen, rewards, dict.fromkeys(agents, True), dict.fromkeys(agents, False), infos
