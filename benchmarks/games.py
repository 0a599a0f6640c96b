"""Scripted opponents for the board games. An observation has the mover's pieces in its first plane."""

import functools
import itertools
from collections.abc import Callable
from pathlib import Path

import numpy as np

import tianshou_ext as tx

_LINES = [(0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6)]
_GAMES = 1000


@functools.cache
def _move_values(board: tuple[int, ...]) -> dict[int, int]:
    """Of tic-tac-toe, for the mover, whose cells are 1."""
    values = {}
    for cell in (cell for cell in range(9) if not board[cell]):
        after = (*board[:cell], 1, *board[cell + 1 :])
        won = any(all(after[i] == 1 for i in line) for line in _LINES)
        values[cell] = 1 if won else -max(_move_values(tuple(-x for x in after)).values(), default=0)
    return values


def unbeaten_by_a_perfect_player(run: Path, make: Callable[[], object]) -> float:
    """The share of games not lost, in the worse seat. The player draws among its best moves."""
    rng = np.random.default_rng(0)

    def perfect(obs: dict[str, np.ndarray]) -> int:
        planes = obs["observation"].reshape(9, 2).astype(int)
        values = _move_values(tuple((planes[:, 0] - planes[:, 1]).tolist()))
        return rng.choice([cell for cell, value in values.items() if value == max(values.values())])

    outcomes = tx.evaluate(run, episodes=_GAMES, env=make, opponents=perfect).outcomes
    return min(1 - seat["losses"] / sum(seat.values()) for seat in outcomes.values())


def _completes_four(own: np.ndarray, row: int, column: int) -> bool:
    def run_length(down: int, right: int) -> int:
        cells = ((row + i * down, column + i * right) for i in range(1, 4))
        return len(list(itertools.takewhile(lambda c: 0 <= c[0] < 6 and 0 <= c[1] < 7 and own[c], cells)))

    return any(run_length(d, r) + run_length(-d, -r) >= 3 for d, r in ((0, 1), (1, 0), (1, 1), (1, -1)))


def wins_against_a_careful_player(run: Path, make: Callable[[], object]) -> float:
    """At connect four. The player takes a win, blocks a loss, and otherwise moves at random."""
    rng = np.random.default_rng(0)

    def careful(obs: dict[str, np.ndarray]) -> int:
        planes, legal = obs["observation"], np.flatnonzero(obs["action_mask"])
        free_rows = 5 - planes.sum((0, 2))
        for side in (0, 1):
            if urgent := [c for c in legal if _completes_four(planes[..., side], free_rows[c], c)]:
                return rng.choice(urgent)
        return rng.choice(legal)

    outcomes = tx.evaluate(run, episodes=_GAMES, env=make, opponents=careful).outcomes
    return sum(seat["wins"] for seat in outcomes.values()) / _GAMES
