"""Does each side learn in a competitive game? Trained and random sides play mpe/simple_adversary-v3.

python benchmarks/adversary.py [OUT]
"""

import statistics
import sys

import tianshou_ext as tx

ENV, STEPS, EPISODES = "mpe/simple_adversary-v3", 100_000, 100


def side_returns(agent: tx.Agent, trained_side: str | None) -> dict[str, float]:
    """Each side's mean return, when only the agents whose names start with `trained_side` are trained."""
    env, totals = tx.make_env(ENV), {"adversary": 0.0, "agent": 0.0}
    for i, name in enumerate(env.possible_agents):
        env.action_space(name).seed(i)
    for episode in range(EPISODES):
        obs, _ = env.reset(seed=episode)
        while env.agents:
            actions = {name: env.action_space(name).sample() for name in env.agents}
            if trained_side:
                actions |= agent.act({name: obs[name] for name in env.agents if name.startswith(trained_side)})
            obs, rewards, *_ = env.step(actions)
            for side in totals:
                totals[side] += statistics.mean(r for name, r in rewards.items() if name.startswith(side)) / EPISODES
    return totals


def main(out: str = "runs/benchmarks/maddpg/simple_adversary-v3") -> None:
    result = tx.sweep("maddpg", ENV, steps=STEPS, recipe="classic", seed_episodes=True, out=out, workers=1)
    agents = [tx.load(path) for path in sorted(result.path.glob("*/seed-?"))]
    baseline = side_returns(agents[0], None)
    print("| side | random, against random | trained, against random: median | each seed |\n|---|--:|--:|---|")
    for side, random in baseline.items():
        scores = [side_returns(agent, side)[side] for agent in agents]
        print(f"| {side} | {random:.1f} | {statistics.median(scores):.1f} | {', '.join(f'{s:.1f}' for s in scores)} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
