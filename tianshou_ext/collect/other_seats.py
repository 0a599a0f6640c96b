"""In self-play, the moves that the current policy makes in the other seats, as rows to learn from."""

from collections.abc import Callable, Sequence

import numpy as np

from tianshou_ext.envs.several.seats import LAST_REWARDS, SEAT, SEAT_REWARD
from tianshou_ext.spaces.masks import info_masks
from tianshou_ext.tree import Fields, Info, Tree, stack, take


class OtherSeats:
    """A move becomes a row at its seat's next turn, or at the game's end. Each seat has a sub-buffer of its own."""

    def __init__(self, envs: int, mask_size: int, write: Callable[[Fields, list[int]], None], on_policy: bool) -> None:
        self.on_policy = on_policy
        """Whether the learner takes every row for a sample of its policy."""
        self.waiting: list[dict[str, Fields]] = [{} for _ in range(envs)]
        """By env and seat, the latest move."""
        self._mask_size = mask_size
        self._write = write

    def moved(self, envs: Sequence[int], obs: Tree, infos: Sequence[Info], act: np.ndarray, record: Fields) -> None:
        if known := [row for row, env in enumerate(envs) if infos[row][SEAT] in self.waiting[env]]:
            turns = [(envs[row], infos[row][SEAT], infos[row][SEAT_REWARD]) for row in known]
            self._close(turns, take(obs, known), info_masks([infos[row] for row in known], self._mask_size))
        for row, env in enumerate(envs):
            self.waiting[env][infos[row][SEAT]] = take({"obs": obs, "act": act, "policy": record}, [row])

    def ended(self, env: int, info: Info) -> None:
        """The learner's game is over. A move whose seat would play on has no known result, and is dropped."""
        rewards = info.get(LAST_REWARDS, {})
        if turns := [(env, seat, rewards[seat]) for seat in self.waiting[env] if seat in rewards]:
            self._close(turns, None, None)
        self.waiting[env] = {}

    def _close(self, turns: list[tuple[int, str, float]], obs_next: Tree | None, mask: np.ndarray | None) -> None:
        rows = take(stack([self.waiting[env][seat] for env, seat, _ in turns]), (slice(None), 0))
        done = np.full(len(turns), obs_next is None)
        rows |= {
            "rew": np.array([reward for *_, reward in turns]),
            "info": {} if mask is None else {"action_mask": mask},
        }
        rows |= {"obs_next": rows["obs"] if obs_next is None else obs_next}
        sub_buffers = [env + len(self.waiting) * (1 + list(self.waiting[env]).index(seat)) for env, seat, _ in turns]
        self._write(rows | {"terminated": done, "truncated": np.zeros_like(done), "done": done}, sub_buffers)
