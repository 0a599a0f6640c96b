"""Every row of metrics.csv in Weights & Biases, offline. `wandb sync` uploads it later. Needs wandb."""

import os

from tianshou.utils import WandbLogger

import tianshou_ext as tx

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
logger = WandbLogger(project="cartpole", disable_stats=True)
run = tx.train("ppo", "CartPole-v1", steps=10_000, logger=logger)
logger.finalize()
