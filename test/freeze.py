"""Writes what a release leaves for later ones to honour: `python test/freeze.py VERSION`.

Run it once, with the release itself on the path. It refuses to overwrite formats/VERSION.
"""

import contextlib
import json
import shutil
import sys
import tempfile
import tomllib
from pathlib import Path

import numpy as np
from helpers import CASES, case, collect, quick_train, update
from pettingzoo import AECEnv
from tianshou.data import Collector, PrioritizedVectorReplayBuffer, VectorReplayBuffer
from tianshou.env import DummyVectorEnv

import tianshou_ext as tx

FORMATS = Path(__file__).with_name("formats")
STEPS = 64
WALK = "frozen_envs:Walk"
RUNS = {
    "dqn-prioritized": ("dqn", "CartPole-v1", {"prioritized": True, "dueling": True}),
    "dqn-masked-dict": ("dqn", "frozen_envs:masked_dict", {"normalize_obs": True}),
    "dqn-stacked-frames": ("dqn", "frozen_envs:stacked_frames", {}),
    "dqn-param-noise": ("dqn", "CartPole-v1", {"param_noise": True}),
    "ppo-shared-layers": ("ppo", "frozen_envs:masked_in_info", {"share_layers": True, "anneal_lr": True}),
    "redq-normalized": ("redq", "frozen_envs:wide_floats", {"normalize_obs": True, "layer_norm": True}),
    "rnn-sac-stored-state": ("rnn-sac", "frozen_envs:masked_in_info", {"stored_state": True, "rnn": "gru"}),
    "maddpg-unlike": ("maddpg", "frozen_envs:unlike_agents", {"twin_critics": True, "normalize_obs": True}),
    "maddpg-shared": ("maddpg", "mpe/simple_spread-v4", {"share_parameters": True, "encoder_sizes": (4,)}),
    "dqn": ("dqn", "CartPole-v1", {}),
    "ppo": ("ppo", "Pendulum-v1", {}),
    "redq": ("redq", "Pendulum-v1", {}),
    "rnn-sac": ("rnn-sac", "Pendulum-v1", {}),
    "recurrent-ppo": ("recurrent-ppo", "CartPole-v1", {}),
    "maddpg": ("maddpg", "mpe/simple_speaker_listener-v4", {}),
    "mappo": ("mappo", "frozen_envs:unlike_agents", {}),
    "ppo-encoder": ("ppo", "CartPole-v1", {"encoder": "frozen_envs:Features"}),
    "ppo-self-play": ("ppo", "classic/tictactoe-v3", {"opponent_pool": 2}),
    "ppo-dict-action": ("ppo", "frozen_envs:dict_actions", {}),
    "dqn-dict-action": ("dqn", "frozen_envs:dict_choices", {}),
    "redq-demonstrations": ("redq", "Pendulum-v1", {"demonstrations": "frozen_envs:demonstrations"}),
    "ppo-logs": ("ppo", "Pendulum-v1", {"demonstrations": "frozen_envs:demonstrations"}),
    "dqn-rule": ("dqn", WALK, {"start_from": "frozen_envs:towards_zero", "verdict_episodes": 3}),
    "redq-rule": ("redq", "Pendulum-v1", {"start_from": "frozen_envs:gentle_torque", "verdict_episodes": 3}),
    "ppo-limits": ("ppo", WALK, {"limits": {"cost": 2}, "steps": 192}),
    "ppo-late-pay": ("ppo", WALK, {"env_kwargs": {"pay": "late"}, "steps": 320}),
    "dqn-late-pay": ("dqn", WALK, {"env_kwargs": {"pay": "late"}, "steps": 320}),
    "dqn-novelty": ("dqn", WALK, {"env_kwargs": {"pay": "never"}, "steps": 320}),
    "dqn-hindsight": ("dqn", "frozen_envs:Reach", {}),
}
RUNS |= {f"{name}-classic": (name, env, {"recipe": "classic"}) for key, (name, env, _) in RUNS.items() if key == name}
PLAIN = {name: (name, {}) for name in CASES}
PLAIN |= {f"{name}-auto": (name, {"recipe": "auto"}) for name in ("recurrent-ppo", "mappo")}
SWEEP = {"seeds": [0, 1], "grid": {"lr": [0.01]}, "episodes": 2, "steps": STEPS, "hidden_sizes": (8,), "num_envs": 2}
SWEEP |= {"collect_steps": 32, "epochs": 1, "eval_episodes": 2, "progress": False, "device": "cpu"}


def flat(action):
    parts = action.values() if isinstance(action, dict) else None
    return np.ravel(action).tolist() if parts is None else [number for part in parts for number in flat(part)]


def game_actions(agent, env, steps):
    env.reset(seed=0)
    taken = []
    for _ in range(steps):
        taken.append(agent.act(env.last()[0]))
        env.step(taken[-1])
    return taken


def episode_actions(folder, env, steps=5):
    """All that a loaded agent does in the first steps of a seeded episode, as a flat list."""
    encoder = tomllib.loads(Path(folder, "config.toml").read_text()).get("encoder", "none")
    agent = tx.load(folder, encoder=None if encoder == "none" else encoder)
    if isinstance(env, AECEnv):
        return game_actions(agent, env, steps)
    (obs, info), reward, taken = env.reset(seed=0), None, []
    for _ in range(steps):
        if hasattr(env, "agents"):
            obs = {name: obs[name] for name in env.agents}
        action = agent.act(obs, reward, info)
        taken += flat(action)
        obs, reward, _, _, info = env.step(action)
    return taken


def plain_case(name, **settings):
    base, own = PLAIN[name]
    return case(base, **own | settings)


def plain_buffer():
    return PrioritizedVectorReplayBuffer(40, 2, alpha=0.6, beta=0.4)


def plain_actions(algorithm, make):
    """What a policy does outside training in the first states of a seeded episode, as a flat list."""
    env = DummyVectorEnv([make])
    env.seed(0)
    buffer = VectorReplayBuffer(10, 1)
    Collector(algorithm, env, buffer).collect(n_step=4, reset_before_collect=True)
    return np.ravel(buffer.act[:4]).tolist()


def freeze(root):
    for name, (algorithm, env, settings) in RUNS.items():
        settings = {"steps": STEPS, "checkpoint_every": 0, "lr": 0.01} | settings
        run = quick_train(algorithm, env, out=root / name, **settings)
        actions = episode_actions(run, tx.make_env(env, **settings.get("env_kwargs", {})))
        (run.path / "episode.json").write_text(json.dumps(actions))
    tx.sweep("ppo", "CartPole-v1", out=root / "sweep", **SWEEP)
    for litter in [*root.rglob("tensorboard"), *root.rglob(".lock"), *root.rglob("curves.png")]:
        shutil.rmtree(litter) if litter.is_dir() else litter.unlink()
    actions = {}
    for name in PLAIN:
        (algorithm, make), file = plain_case(name), root / "plain" / f"{name}.npz"
        buffer = collect(algorithm, make, 40, plain_buffer())
        update(algorithm, buffer)
        update(algorithm, buffer)
        tx.save_checkpoint(file, algorithm, buffer, extra={"epoch": (1, None)})
        actions[name] = plain_actions(algorithm, make)
    (root / "plain-actions.json").write_text(json.dumps(actions))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):  # The files record where they were made.
        freeze(Path("runs"))
        shutil.copytree("runs", FORMATS / sys.argv[1])
