"""Play tic-tac-toe against a run: `python examples/tictactoe.py [RUN]`. Given none, it trains one first."""

import sys

import tianshou_ext as tx

GAME = "classic/tictactoe-v3"
agent = tx.load(sys.argv[1] if len(sys.argv) > 1 else tx.train("ppo", GAME))
env = tx.make_env(GAME)
env.reset()
you = env.possible_agents[input("Do you want to start? [y/n] ").strip().lower() != "y"]


def show() -> None:
    cells = env.observe(you)["observation"].reshape(9, 2)
    marks = ["X" if own else "O" if other else str(number) for number, (own, other) in enumerate(cells)]
    print(*(" ".join(marks[row : row + 3]) for row in (0, 3, 6)), sep="\n")


for player in env.agent_iter():
    obs, reward, terminated, truncated, _ = env.last()
    if terminated or truncated:
        if player == you:
            show()
            print({1: "You win.", 0: "A draw.", -1: "You lose."}[reward])
        env.step(None)
    elif player == you:
        show()
        free = [str(cell) for cell in obs["action_mask"].nonzero()[0]]
        while (move := input("You are X. Which cell? ").strip()) not in free:
            print("Choose from", *free)
        env.step(int(move))
    else:
        env.step(agent.act(obs))
