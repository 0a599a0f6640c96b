"""A thousand drones in torch learn to hover, and are judged against a PD controller. It takes about half a minute."""

import torch

import tianshou_ext as tx

device = "cuda" if torch.cuda.is_available() else "cpu"
run = tx.train("ppo", tx.Hover, env_kwargs={"num_envs": 1024, "device": device}, baseline=tx.hover_rule)

agent, env = tx.load(run), tx.Hover(4, device)
obs, _ = env.reset(seed=0)
for _ in range(150):
    obs, *_ = env.step(agent.act_batch({"policy": obs["policy"]}))  # It never needed the critic's group.
print("Metres from the goal:", obs["policy"][:, :2].norm(dim=1))
