"""Acting with memory."""

from abc import ABC
from collections.abc import Callable

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from tianshou_ext.algorithms.base.policy import BasePolicy
from tianshou_ext.collect.acting import Decision
from tianshou_ext.nets.distributions import Output
from tianshou_ext.nets.recurrent import RecurrentNet
from tianshou_ext.replay.buffers import rewrite
from tianshou_ext.replay.rows import Rows
from tianshou_ext.replay.table import Table
from tianshou_ext.tree import Fields, take, tree_map


class RecurrentPolicy(BasePolicy, ABC):
    """Carries the actor's memory from step to step, and on request the critics' too."""

    actor: RecurrentNet
    _recorded: dict[str, RecurrentNet] | None = None

    def record_memories(self, critics: dict[str, RecurrentNet]) -> None:
        """Run these critics while acting, and store each state from before a step in the buffer.

        They stay the algorithm's modules: a saved policy does not hold them.
        """
        self._recorded = critics

    def standardize_only(self, wanted: Callable[[spaces.Box], bool]) -> None:
        """Also leaves out a one-hot previous action, which standardised would weigh as much as n measurements."""
        super().standardize_only(wanted)
        if self.normalizer is not None and not self.actions.is_box:
            self.normalizer.leave("prev_action")

    def memory_sizes(self) -> dict[str, int]:
        return {name: net.state_size for name, net in {"actor": self.actor, **(self._recorded or {})}.items()}

    def recorded_floats(self) -> int:
        return 0 if self._recorded is None else sum(self.memory_sizes().values())

    def advance(self, inputs: Fields) -> tuple[Output, dict[str, Tensor]]:
        """The actor's output for one step, and every memory after it."""
        obs = self.normalized(inputs["obs"])
        features, state = self.actor.step(obs, inputs["actor"])
        memories = {name: net.step(obs, inputs[name])[1] for name, net in (self._recorded or {}).items()}
        return self.actor.head(features), {"actor": state, **memories}

    def output(self, inputs: Fields) -> Output:
        return self.actor.forward(inputs["obs"], inputs["actor"])[0]

    def remember(self, rows: Rows) -> np.ndarray:
        """Go through the rows' episodes with the current networks, and replace the memories that are stored there.

        Gives the actor's memory from before each row, in time order.
        """
        index, same_episode = rows.ordered()
        memories = tree_map(lambda size: np.zeros((len(index), size), np.float32), self.memory_sizes())
        now = np.flatnonzero(~np.roll(same_episode, 1) & same_episode)
        while len(now):
            inputs = take(memories, now) | {"obs": rows.seen("obs", index[now], self.mask_size)}
            now = now + 1
            for name, state in self.runner.infer(lambda batch: self.advance(batch)[1], inputs, eager=True).items():
                memories[name][now] = state
            now = now[same_episode[now]]
        if self._recorded is not None:
            rewrite(rows.buffer, {"policy": {"memory": memories}}, index)
        return memories["actor"]

    def _finish(self, decision: Decision, previous_state: Fields | None) -> None:
        if self._recorded is not None:
            decision.record["memory"] = {name: decision.inputs[name] for name in self.memory_sizes()}


def stored_memories(table: Table, index: Tensor, sizes: dict[str, int]) -> dict[str, Tensor]:
    """The states from before the rows at `index`. Rows that bypassed the policy give zeros."""
    if "memory" not in table.columns.get("policy", ()):
        return zero_memories(index, sizes)
    return {name: table.read(index, "policy", "memory", name) for name in sizes}


def zero_memories(index: Tensor, sizes: dict[str, int]) -> dict[str, Tensor]:
    return {name: torch.zeros(len(index), size, device=index.device) for name, size in sizes.items()}
