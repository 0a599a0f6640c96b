"""The same training job in each library. `speed.py` runs each in a process of its own.

Every contender returns a function that trains for a number of env steps more. All use one thread,
the same networks, batch size and update ratio, and no evaluation.
"""

import contextlib
import functools
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

Train = Callable[[int], Any]

OURS: dict[str, tuple[str, dict[str, Any]]] = {
    "dqn": (
        "CartPole-v1",
        {"batch_size": 64, "collect_steps": 4, "updates_per_step": 0.25, "warmup_steps": 1000, "is_double": False},
    ),
    "ppo": ("CartPole-v1", {"num_envs": 8, "collect_steps": 2048, "epochs": 10, "batch_size": 64}),
    "recurrent-ppo": (
        "CartPole-v1",
        {"num_envs": 8, "collect_steps": 2048, "epochs": 10, "batch_size": 256, "encoder_sizes": ()}
        | {"prev_action": False, "prev_reward": False},
    ),
    "envpool": ("CartPole-v1", {"collect_steps": 8192, "epochs": 4, "batch_size": 1024}),
    "mappo": (
        "mpe/simple_spread-v4",
        {"num_envs": 20, "collect_steps": 1000, "epochs": 5, "batch_size": 250}
        | {"env_kwargs": {"continuous_actions": True}},
    ),
    "redq": ("Hopper-v5", {"warmup_steps": 300}),
    "dqn-pong": (
        "ALE/Pong-v5",
        {"batch_size": 32, "collect_steps": 4, "warmup_steps": 200, "is_double": False, "hidden_sizes": (512,)}
        | {"buffer_size": 10_000},
    ),
    "ppo-pong": ("ALE/Pong-v5", {}),
    "ppo-batched": (
        "tianshou_ext:Hover",
        {"collect_steps": 24 * 4096, "epochs": 5, "batch_size": 6 * 4096, "hidden_sizes": (128, 128), "lr": 1e-3}
        | {"normalize_obs": True, "critic_only": ["critic"], "ent_coef": 0.005, "vf_clip": 0.2},
    ),
    "maddpg": (
        "mpe/simple_spread-v4",
        {"num_envs": 20, "batch_size": 1024, "collect_steps": 100, "updates_per_step": 0.01, "warmup_steps": 1000}
        | {"env_kwargs": {"continuous_actions": True}},
    ),
}
RECIPES = {
    "dqn-auto": ("dqn", "CartPole-v1", 50_000),
    "ppo-auto": ("ppo", "Hopper-v5", 1_000_000),
    "redq-auto": ("redq", "HalfCheetah-v5", 100_000),
    "rnn-sac-auto": ("rnn-sac", "tianshou_ext/PendulumNoVel-v1", 30_000),
    "recurrent-ppo-auto": ("recurrent-ppo", "tianshou_ext/CartPoleNoVel-v1", 100_000),
    "maddpg-auto": ("maddpg", "mpe/simple_spread-v4", 400_000),
    "mappo-auto": ("mappo", "mpe/simple_spread-v4", 1_000_000),
}
"""Jobs with nothing set but the steps that the recipe plans for."""


def ours(job: str, device: str, compile: bool = False) -> Train:
    """The loop of `tx.train`, with its logging, paused between calls and without the final save."""
    import tianshou_ext as tx
    from tianshou_ext.plan.plan import Plan
    from tianshou_ext.training.build.setup import build
    from tianshou_ext.training.loop import Training
    from tianshou_ext.training.periodic.jobs import Jobs
    from tianshou_ext.training.periodic.saving import Saver

    if job in RECIPES:
        algorithm, env, planned = RECIPES[job]
        settings: dict[str, Any] = {"steps": planned} | ({"compile": True} if compile else {})
    else:
        algorithm, (env, settings) = (
            job.replace("envpool", "ppo").removesuffix("-pong").removesuffix("-batched"),
            OURS[job],
        )
        settings = settings | {"recipe": "classic"} | ({"compile": compile} if device == "cpu" else {})
    quiet = {
        "eval_every": 0,
        "checkpoint_every": 0,
        "progress": False,
        "threads": int(os.environ.get("OMP_NUM_THREADS", 0)) or None,
    }

    def make(**kwargs: Any) -> Any:
        """A factory, so that no preset applies."""
        if job == "envpool":
            return __import__("envpool").make_gymnasium(env, num_envs=64, num_threads=1)
        return tx.Hover(4096, device) if job == "ppo-batched" else tx.make_env(env, **kwargs)

    plan = Plan.resolve(algorithm, env if job == "ppo-pong" else make, settings | quiet | {"device": device})
    stack = contextlib.ExitStack()
    training = Training(build(plan, stack))
    saver = Saver(training.setup, Path(stack.enter_context(tempfile.TemporaryDirectory())))

    def train(steps: int, keep_open: Any = stack) -> None:
        training.run = saver.run = training.setup.plan.with_run(steps=training.step + steps).run
        with contextlib.closing((jobs := Jobs(saver, ([], None), [])).tally):
            training.train(jobs)

    return train


def stable_baselines(job: str, device: str, jax: bool = False) -> Train:
    from stable_baselines3.common.env_util import make_vec_env

    library = __import__("sbx" if jax else "sb3_contrib" if job == "recurrent-ppo" else "stable_baselines3")
    if job.endswith("-pong"):
        return _stable_baselines_on_pong(library, job, device)
    if job == "dqn":
        options = {"learning_starts": 1000, "train_freq": 4, "buffer_size": 100_000, "target_update_interval": 1000}
        model = library.DQN(
            "MlpPolicy", "CartPole-v1", batch_size=64, policy_kwargs={"net_arch": [64, 64]}, device=device, **options
        )
    elif job in ("ppo", "envpool"):
        own = OURS[job][1]
        envs = make_vec_env("CartPole-v1", own.get("num_envs", 64))
        options = {"n_steps": own["collect_steps"] // envs.num_envs, "batch_size": own["batch_size"]}
        model = library.PPO(
            "MlpPolicy", envs, n_epochs=own["epochs"], policy_kwargs={"net_arch": [64, 64]}, device=device, **options
        )
    else:
        envs, net = make_vec_env("CartPole-v1", 8), {"net_arch": [64], "lstm_hidden_size": 64}
        model = library.RecurrentPPO(
            "MlpLstmPolicy", envs, n_steps=256, batch_size=256, n_epochs=10, policy_kwargs=net, device=device
        )
    return lambda steps: model.learn(steps, reset_num_timesteps=False)


def _stable_baselines_on_pong(library: Any, job: str, device: str) -> Train:
    from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

    import tianshou_ext as tx

    make = functools.partial(tx.make_env, "ALE/Pong-v5")
    if job == "dqn-pong":
        options = {"learning_starts": 200, "train_freq": 4, "buffer_size": 10_000, "batch_size": 32}
        model = library.DQN("CnnPolicy", DummyVecEnv([make]), device=device, **options)
    else:
        model = library.PPO(
            "CnnPolicy", SubprocVecEnv([make] * 8), n_steps=128, n_epochs=4, batch_size=256, device=device
        )
    return lambda steps: model.learn(steps, reset_num_timesteps=False)


def stock_tianshou(job: str, device: str) -> Train:
    import torch
    from tianshou import trainer
    from tianshou.algorithm.modelfree import dqn, ppo, redq, reinforce, sac
    from tianshou.algorithm.optim import AdamOptimizerFactory
    from tianshou.data import Collector, VectorReplayBuffer
    from tianshou.env import DummyVectorEnv
    from tianshou.env.atari.atari_network import DQNet
    from tianshou.utils.net import common, continuous, discrete

    import tianshou_ext as tx

    name, settings = OURS[job]
    env, count, adam = tx.make_env(name), settings.get("num_envs", 1), AdamOptimizerFactory(lr=3e-4)
    shape, space = env.observation_space.shape, env.action_space
    if job.startswith("dqn"):
        net = (
            DQNet(*shape, space.n)
            if "pong" in job
            else common.Net(state_shape=shape, action_shape=2, hidden_sizes=[64, 64])
        )
        policy = dqn.DiscreteQLearningPolicy(model=net, action_space=space, eps_training=0.1)
        algorithm = dqn.DQN(policy=policy, optim=adam, target_update_freq=250, is_double=False, huber_loss_delta=1)
        loop = {"collection_step_num_env_steps": 4, "update_step_num_gradient_steps_per_sample": 0.25}
        loop["batch_size"] = settings["batch_size"]
    elif job == "ppo":
        bodies = [common.Net(state_shape=shape, hidden_sizes=[64, 64], activation=torch.nn.Tanh) for _ in range(2)]
        policy = reinforce.DiscreteActorPolicy(
            actor=discrete.DiscreteActor(preprocess_net=bodies[0], action_shape=2, softmax_output=False),
            action_space=space,
        )
        algorithm = ppo.PPO(
            policy=policy, critic=discrete.DiscreteCritic(preprocess_net=bodies[1]), optim=adam, max_grad_norm=0.5
        )
        loop = {"collection_step_num_env_steps": 2048, "update_step_num_repetitions": 10, "batch_size": 64}
    else:

        def layer(inputs: int, outputs: int) -> Any:
            return common.EnsembleLinear(10, inputs, outputs)

        body = common.Net(state_shape=shape, hidden_sizes=[256, 256])
        actor = continuous.ContinuousActorProbabilistic(
            preprocess_net=body, action_shape=3, unbounded=True, conditioned_sigma=True
        )
        body = common.Net(state_shape=shape, action_shape=3, hidden_sizes=[256, 256], concat=True, linear_layer=layer)
        critic = continuous.ContinuousCritic(preprocess_net=body, linear_layer=layer, flatten_input=False)
        policy = redq.REDQPolicy(actor=actor, action_space=space)
        algorithm = redq.REDQ(
            policy=policy, policy_optim=adam, critic=critic, critic_optim=adam, alpha=sac.AutoAlpha(-3, 0.0, adam)
        )
        loop = {"collection_step_num_env_steps": 1, "update_step_num_gradient_steps_per_sample": 20, "batch_size": 256}
    frames_once = {"stack_num": 4, "save_only_last_obs": True, "ignore_obs_next": True} if "pong" in job else {}
    buffer = VectorReplayBuffer(2048 if job == "ppo" else settings.get("buffer_size", 100_000), count, **frames_once)
    collector = Collector(
        algorithm.to(device), DummyVectorEnv([lambda: tx.make_env(name)] * count), buffer, exploration_noise=True
    )
    collector.reset()
    params = trainer.OnPolicyTrainerParams if job == "ppo" else trainer.OffPolicyTrainerParams

    def train(steps: int) -> None:
        if warmup := max(0, settings.get("warmup_steps", 0) - collector.collect_step):
            collector.collect(n_step=warmup, random=True)
        options = params(
            training_collector=collector, max_epochs=1, epoch_num_steps=steps - warmup, show_progress=False, **loop
        )
        algorithm.create_trainer(options).run(reset_collectors=False)

    return train


def _torchrl_env(job: str) -> Any:
    from torchrl import envs

    import tianshou_ext as tx

    name, settings = OURS[job]
    return envs.SerialEnv(
        settings["num_envs"], lambda: envs.PettingZooWrapper(tx.make_env(name, **settings["env_kwargs"]))
    )


def torchrl_mappo(job: str, device: str) -> Train:
    import torch
    from tensordict.nn import NormalParamExtractor, TensorDictModule
    from torchrl import collectors, modules, objectives

    env, settings = _torchrl_env(job), OURS[job][1]
    obs, act, loc, scale, value = (("agent", key) for key in ("observation", "action", "loc", "scale", "state_value"))
    shape = {"n_agents": 3, "share_params": True, "depth": 2, "num_cells": 64}
    net = torch.nn.Sequential(modules.MultiAgentMLP(18, 10, centralized=False, **shape), NormalParamExtractor())
    actor = modules.ProbabilisticActor(
        TensorDictModule(net, [obs], [loc, scale]),
        in_keys=[loc, scale],
        out_keys=[act],
        distribution_class=modules.TanhNormal,
        distribution_kwargs={"low": 0.0, "high": 1.0},
        return_log_prob=True,
    ).to(device)
    critic = TensorDictModule(modules.MultiAgentMLP(18, 1, centralized=True, **shape), [obs], [value]).to(device)
    loss = objectives.ClipPPOLoss(actor, critic)
    loss.set_keys(action=act, value=value, **{key: ("agent", key) for key in ("reward", "done", "terminated")})
    loss.make_value_estimator(objectives.ValueEstimators.GAE, gamma=0.99, lmbda=0.95)
    optimizer, count = torch.optim.Adam(loss.parameters(), lr=7e-4), settings["collect_steps"]
    batches = iter(collectors.Collector(env, actor, frames_per_batch=count, policy_device=device))

    def train(steps: int) -> None:
        for _ in range(steps // count):
            rollout = next(batches).to(device)
            with torch.no_grad():
                loss.value_estimator(
                    rollout, params=loss.critic_network_params, target_params=loss.target_critic_network_params
                )
            for _ in range(settings["epochs"]):
                for batch in rollout.reshape(-1)[torch.randperm(count)].split(settings["batch_size"]):
                    losses = loss(batch)
                    (losses["loss_objective"] + losses["loss_critic"] + losses["loss_entropy"]).backward()
                    torch.nn.utils.clip_grad_norm_(loss.parameters(), 0.5)
                    optimizer.step()
                    optimizer.zero_grad()

    return train


def torchrl_maddpg(job: str, device: str) -> Train:
    import torch
    from tensordict.nn import TensorDictModule, TensorDictSequential
    from torchrl import collectors, data, modules, objectives

    env = _torchrl_env(job)
    obs, act, both, value = (("agent", key) for key in ("observation", "action", "both", "state_action_value"))
    shape = {"n_agents": 3, "share_params": False, "depth": 2, "num_cells": 64, "activation_class": torch.nn.ReLU}
    net = torch.nn.Sequential(modules.MultiAgentMLP(18, 5, centralized=False, **shape), torch.nn.Sigmoid())
    actor = TensorDictModule(net, [obs], [act]).to(device)
    critic = TensorDictSequential(
        TensorDictModule(lambda o, a: torch.cat([o, a], -1), [obs, act], [both]),
        TensorDictModule(modules.MultiAgentMLP(23, 1, centralized=True, **shape), [both], [value]),
    ).to(device)
    loss = objectives.DDPGLoss(actor, critic, delay_actor=True, delay_value=True)
    loss.set_keys(
        state_action_value=value, reward=("agent", "reward"), done=("agent", "done"), terminated=("agent", "terminated")
    )
    loss.make_value_estimator(objectives.ValueEstimators.TD0, gamma=0.95)
    targets = objectives.SoftUpdate(loss, tau=0.01)
    groups = {"loss_value": loss.value_network_params, "loss_actor": loss.actor_network_params}
    optimizers = {name: torch.optim.Adam(params.flatten_keys().values(), lr=1e-3) for name, params in groups.items()}
    noise = modules.AdditiveGaussianModule(
        env.full_action_spec_unbatched[act], sigma_init=0.1, sigma_end=0.1, action_key=act
    )
    batches = iter(
        collectors.Collector(env, TensorDictSequential(actor, noise), frames_per_batch=100, policy_device=device)
    )
    buffer = data.ReplayBuffer(storage=data.LazyTensorStorage(200_000), batch_size=1024)

    def train(steps: int) -> None:
        for _ in range(steps // 100):
            buffer.extend(next(batches).reshape(-1))
            losses = loss(buffer.sample().to(device))
            (losses["loss_value"] + losses["loss_actor"]).backward()
            for optimizer in optimizers.values():
                torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.5)
                optimizer.step()
                optimizer.zero_grad()
            targets.step()

    return train


def env_alone(job: str, device: str) -> Train:
    import numpy as np

    import tianshou_ext as tx

    name, settings = OURS[job]
    env, rng = tx.make_env(name, **settings["env_kwargs"]), np.random.default_rng(0)
    env.reset(seed=0)

    def train(steps: int) -> None:
        for actions in rng.random((steps, 3, 5), np.float32):
            env.step(dict(zip(env.agents, actions, strict=True)))
            if not env.agents:
                env.reset()

    return train


def rsl_rl(job: str, device: str) -> Train:
    """Its layers have ELU where ours have tanh."""
    import rsl

    runner = rsl.runner(4096, device)
    return lambda steps: runner.learn(steps // (4096 * rsl.STEPS_PER_ENV))


CONTENDERS: dict[str, Callable[[str, str], Train]] = {
    "ours": ours,
    "ours, compiled": lambda job, device: ours(job, device, compile=True),
    "Tianshou": stock_tianshou,
    "Stable-Baselines3": stable_baselines,
    "sb3-contrib": stable_baselines,
    "SBX": lambda job, device: stable_baselines(job, device, jax=True),
    "TorchRL": lambda job, device: (torchrl_mappo if job == "mappo" else torchrl_maddpg)(job, device),
    "rsl_rl": rsl_rl,
    "the env alone": env_alone,
}
