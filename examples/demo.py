"""Train PPO to balance a pole, score it on fresh episodes, and draw its learning curve."""

import tianshou_ext as tx

run = tx.train("ppo", "CartPole-v1")
print(f"Mean return over 100 fresh episodes: {tx.evaluate(run).mean:.1f} of a possible 500.")
print(f"The run is in {run.path}, and its learning curve is {tx.plot(run)}.")
