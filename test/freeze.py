"""Writes what a release leaves for later ones to honour: `python test/freeze.py VERSION`.

Run it once, with the release itself on the path. It adds to formats/VERSION and overwrites nothing.
"""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
from helpers import CASES, case, collect, quick_train, update
from tianshou.data import PrioritizedVectorReplayBuffer

import tianshou_ext as tx

FORMATS = Path(__file__).with_name("formats")
STEPS = 64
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
}


def episode_actions(folder, env, steps=5):
    """All that a loaded agent does in the first steps of a seeded episode, as a flat list."""
    agent, (obs, info), reward, taken = tx.load(folder), env.reset(seed=0), None, []
    for _ in range(steps):
        if hasattr(env, "agents"):
            obs = {name: obs[name] for name in env.agents}
        action = agent.act(obs, reward, info)
        taken += np.hstack(list(action.values()) if isinstance(action, dict) else [action]).tolist()
        obs, reward, _, _, info = env.step(action)
    return taken


def plain_buffer():
    return PrioritizedVectorReplayBuffer(40, 2, alpha=0.6, beta=0.4)


def freeze(root):
    for name, (algorithm, env, settings) in RUNS.items():
        if not (folder := root / name).exists():
            quick_train(algorithm, env, out=folder, steps=STEPS, checkpoint_every=0, lr=0.01, **settings)
            (folder / "episode.json").write_text(json.dumps(episode_actions(folder, tx.make_env(env))))
            shutil.rmtree(folder / "tensorboard")
            (folder / ".lock").unlink(missing_ok=True)
    for name in CASES:
        if not (file := root / "plain" / f"{name}.npz").exists():
            algorithm, make = case(name)
            buffer = collect(algorithm, make, 40, plain_buffer())
            update(algorithm, buffer)
            update(algorithm, buffer)
            tx.save_checkpoint(file, algorithm, buffer, extra={"epoch": (1, None)})
            following = [update(algorithm, buffer).get_loss_stats_dict() for _ in range(3)]
            file.with_suffix(".json").write_text(json.dumps(following))


if __name__ == "__main__":
    freeze(FORMATS / sys.argv[1])
