"""Playing a whole collection on a simulator's device, before the host sees any of it.

Observations go to the actor, and its actions to the simulator, as tensors, and nothing waits for the device. The
results then come to the host together. The collector goes through them as if it were stepping, so checks, episode
statistics and the buffer's rows have one implementation.
"""

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

from tianshou_ext.collect.acting import ArrayPolicy
from tianshou_ext.engine.device import send
from tianshou_ext.envs.batched.arrays import cloned, first_tensor, to_host_together
from tianshou_ext.envs.batched.simulator import Simulator
from tianshou_ext.envs.vector.native import NativeEnvs
from tianshou_ext.spaces.actions import torch_dtype
from tianshou_ext.spaces.observations import space_tree
from tianshou_ext.tree import leaves, tree_map

_MOST_BYTES = 2**28
"""Of the observations that wait on the device."""


def simulator_at_hand(envs: object, policy: ArrayPolicy) -> Simulator | None:
    """The simulator, if its tensors can go to the policy as they are, with no work of the host's between two steps."""
    if not (isinstance(envs, NativeEnvs) and envs.batched is envs.envs and envs.batched is not None):
        return None
    simulator = envs.batched.simulator
    example = first_tensor(simulator.raw[0])
    space = envs.observation_space
    parts = space.values() if isinstance(space, spaces.Dict) else [space]
    plain = all(isinstance(part, spaces.Box) for part in parts) and envs.actions is None and envs.previous is None
    restarts = simulator.mode == AutoresetMode.SAME_STEP and simulator.mode_is_known
    beside = isinstance(example, torch.Tensor) and example.device == policy.device_for_tensors
    return simulator if plain and restarts and beside and not (simulator.has_masks or envs.batched.evaluates) else None


@torch.no_grad()
def play_ahead(simulator: Simulator, policy: ArrayPolicy, steps: int) -> list[np.ndarray]:
    """Up to so many steps. Gives their actions in the policy's scale, and leaves the results with the simulator."""
    tree = space_tree(simulator.observation_space)
    size = sum(np.prod(part.shape) * part.dtype.itemsize for part in leaves(tree)) * simulator.count
    obs = simulator.raw[0]
    noise = [policy.action_noise(simulator.count) for _ in range(min(steps, max(_MOST_BYTES // size, 1)))]
    played = []
    for own in send(np.array(noise), first_tensor(obs).device):
        seen = tree_map(lambda part, x: x.reshape(-1, *part.shape).to(torch_dtype(part.dtype)), tree, obs)
        act, for_env = policy.act_on_tensors(seen, own)
        result = simulator.raw_step(for_env)
        obs = result[0]
        played.append((act, cloned(result)))
    acts, results = zip(*to_host_together(played), strict=True)
    simulator.ahead.extend(results)
    return list(acts)
