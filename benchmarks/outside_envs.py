"""Envs from PyPI that others wrote, each with the rule that a practitioner would use.

They need the packages in benchmarks/outside.txt. The wrappers here only mend an old interface or cut an episode.
"""

import contextlib
import datetime
import importlib
from collections.abc import Callable
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np


class JobShop(gym.Wrapper):
    """JSSEnv's instance ta01: 15 jobs on 15 machines. The last `info` has the makespan."""

    def __init__(self) -> None:
        made = importlib.import_module("JSSEnv.envs.jss_env").JssEnv
        super().__init__(made({"instance_path": resources.files("JSSEnv.envs") / "instances" / "ta01"}))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple:
        return self.env.reset(), {}

    def step(self, action: Any) -> tuple:
        return *self.env.step(action)[:4], {"makespan": self.env.current_time_step}


def most_work_remaining(obs: dict[str, np.ndarray]) -> int:
    """Of the jobs that can start, the one that has had the least work so far. Its makespan is 1,426."""
    return int(np.where(obs["action_mask"][:-1], obs["real_obs"][:, 3], np.inf).argmin())


def motor() -> gym.Env:
    """Current control of a permanent-magnet motor, at 10 kHz."""
    env = importlib.import_module("gym_electric_motor").make("Cont-CC-PMSM-v0", visualization=())
    return gym.wrappers.TimeLimit(env, 200)


class CurrentController:
    """PI control of the d and q currents at a bandwidth of 10,000 rad/s, with the back-EMF fed forward."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.integral = np.zeros(2)

    def __call__(self, obs: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
        state, wanted = obs
        current, speed, angle = 400 * state[5:7], 3 * 418.88 * state[0], np.pi * state[12]
        error = 400 * wanted - current
        inductance = np.array([0.37e-3, 1.2e-3])
        flux = inductance * current + [0.066, 0]
        volts = 10_000 * (inductance * error + 0.018 * self.integral) + speed * np.array([-flux[1], flux[0]])
        if (size := np.hypot(*volts)) > 150:
            volts *= 150 / size
        else:
            self.integral += 1e-4 * error
        phases = angle - np.array([0, 2, -2]) * np.pi / 3
        return (volts[0] * np.cos(phases) - volts[1] * np.sin(phases)) / 150


def supply() -> gym.Env:
    """Eleven orders a day in a network of factories, warehouses and a shop that sells 20 a day. Bounds are 3,100."""
    return gym.make("gym_invmgmt:GymInvMgmt/MultiEchelon-v0")


def standing_orders(obs: np.ndarray) -> np.ndarray:
    """The mean demand, split evenly at each stage. The factories' stock lasts the month, so they order nothing."""
    return np.array([10, 10, 10 / 3, 5, 10 / 3, 10 / 3, 5, 0, 0, 0, 0])


def newsvendor() -> gym.Env:
    """Orders arrive after five days. Prices, costs and the mean demand are drawn anew for each episode."""
    return gym.make("or_gymnasium:Newsvendor-v0")


def share_of_forecast(obs: np.ndarray) -> np.ndarray:
    """The best of a grid of shares. This env charges so much for leftovers that the textbook's quantile loses money."""
    return 0.8 * obs[4:5]


class Chargers(gym.Wrapper):
    """EV2Gym's 25 two-way chargers under Dutch prices, for one weekday in steps of 15 minutes.

    It replays a record of prices. It trains on 2022, and 2023 is held out.
    """

    def __init__(self, held_out: bool = False) -> None:
        names = "models.ev2gym_env", "rl_agent.reward", "rl_agent.state"
        env, reward, state = (importlib.import_module(f"ev2gym.{name}") for name in names)
        folder = Path(str(resources.files("ev2gym")))
        config = str(folder / "example_config_files" / "V2GProfitMax.yaml")
        with contextlib.chdir(folder.parent):  # The file names its data by relative paths.
            made = env.EV2Gym(config, reward_function=reward.profit_maximization, state_function=state.V2G_profit_max)
        super().__init__(made)
        made.config["random_day"] = False
        first = datetime.datetime(2022 + held_out, 1, 1, made.config["hour"], made.config["minute"])
        self.days = [day for i in range(360) if (day := first + datetime.timedelta(i)).weekday() < 5]
        self.rng = np.random.default_rng()

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple:
        self.rng = self.rng if seed is None else np.random.default_rng(seed)
        self.env.sim_starting_date = self.days[self.rng.integers(len(self.days))]
        return self.env.reset(seed=int(self.rng.integers(10**6)))


def charge_at_once(obs: np.ndarray) -> np.ndarray:
    return np.ones(25)


def cells() -> gym.Env:
    """Five phones walk among three base stations. An action toggles one connection of each."""
    return gym.make("mobile_env:mobile-small-central-v0")


def strongest_cell(obs: np.ndarray) -> np.ndarray:
    """Handover: connect to the strongest station, and then drop the others."""
    actions = []
    for phone in obs.reshape(5, 7):
        connected, best = np.flatnonzero(phone[:3] > 0), phone[3:6].argmax()
        others = connected[connected != best]
        actions.append(best + 1 if best not in connected else others[0] + 1 if len(others) else 0)
    return np.array(actions)


class House(gym.Env):
    """Bauwerk's house with solar panels and a battery. It replays a year's record, a week at a time.

    Every fourth week is held out.
    """

    def __init__(self, held_out: bool = False) -> None:
        made = importlib.import_module("bauwerk.envs.solar_battery_house").SolarBatteryHouseCoreEnv
        self.house = made({"episode_len": 168, "obs_keys": ["load", "pv_gen", "battery_cont", "time_of_day"]})
        draw = self.house.grid.draw_power
        self.house.grid.draw_power = lambda power: np.asarray(draw(power)).item()
        self.weeks = [week for week in range(51) if (week % 4 == 3) == held_out]
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (5,))
        self.action_space = gym.spaces.Box(-1, 1, (1,))

    def _flat(self, obs: dict[str, np.ndarray]) -> np.ndarray:
        return np.concatenate([np.ravel(part) for part in obs.values()], dtype=np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple:
        super().reset(seed=seed)
        self.house.load.fixed_start = self.house.solar.fixed_start = 168 * int(self.np_random.choice(self.weeks))
        obs = self.house.reset()[0]
        self.house.time_step = self.house.time_step.view(_Scalar)
        return self._flat(obs), {}

    def step(self, action: np.ndarray) -> tuple:
        obs, reward, over, _, _ = self.house.step(np.float32(action).view(_Scalar))
        return self._flat(obs), reward, False, over, {}


class _Scalar(np.ndarray):
    """Bauwerk calls float() and int() on arrays with an axis, which NumPy no longer allows."""

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())


def self_consumption(obs: np.ndarray) -> np.ndarray:
    """Store what the panels make beyond the load, and cover the load from the battery."""
    return np.float32([np.clip((obs[1] - obs[0]) / 7.5, -1, 1)])


def aircraft() -> gym.Env:
    """A Cessna in JSBSim is to hold its altitude and its heading."""
    importlib.import_module("jsbsim").FGJSBBase().debug_lvl = 0
    return gym.make("jsbgym:C172-HeadingControlTask-Shaping.STANDARD-NoFG-v0")


def autopilot(obs: np.ndarray) -> np.ndarray:
    """The heading asks for a bank, and the altitude for a pitch. PD loops hold both."""
    _, pitch, roll, _, _, _, rolling, pitching, _, high, off_track = obs
    bank = np.clip(-0.03 * off_track, -0.4, 0.4)
    climb = np.clip(-0.002 * high, -0.15, 0.15)
    return np.clip([1.0 * (bank - roll) - 0.2 * rolling, -2.0 * (climb - pitch) + 0.3 * pitching, 0], -1, 1)


class Case(NamedTuple):
    trade: str
    package: str
    make: Callable[..., gym.Env]
    rule: object
    set_aside: bool = False
    """Nothing was trained on it until the recipes were frozen."""
    episodes: int = 50
    """For its row of the table."""
    held_out: dict[str, Any] | None = None
    """The `env_kwargs` of evaluations, if it replays a record."""


CASES = {
    "job shop": Case("manufacturing", "JSSEnv", JobShop, most_work_remaining, episodes=1),
    "motor": Case("electric drives", "gym-electric-motor", motor, CurrentController),
    "supply": Case("logistics", "gym-invmgmt", supply, standing_orders),
    "newsvendor": Case("retail", "or-gymnasium", newsvendor, share_of_forecast),
    "chargers": Case("vehicle charging", "ev2gym", Chargers, charge_at_once, episodes=10, held_out={"held_out": True}),
    "cells": Case("mobile networks", "mobile-env", cells, strongest_cell, True),
    "house": Case("home energy", "bauwerk", House, self_consumption, True, held_out={"held_out": True}),
    "aircraft": Case("aviation", "jsbgym", aircraft, autopilot, True, 1),
}
