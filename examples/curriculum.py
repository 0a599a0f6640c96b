"""A curriculum: the pendulum trains under weak gravity at first. Evaluation keeps the real one."""

import tianshou_ext as tx

STEPS = 100_000


def add_gravity(progress: tx.Progress) -> None:
    progress.envs.set_env_attr("g", 10 * min(1, 0.5 + progress.step / STEPS))


run = tx.train("ppo", "Pendulum-v1", steps=STEPS, callbacks=[add_gravity])
print("Mean return under full gravity:", tx.evaluate(run, episodes=10).mean)
