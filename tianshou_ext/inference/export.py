"""ONNX models that take raw observations and give env actions."""

import contextlib
import json
import logging
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from tianshou_ext.algorithms.base.policy import TeamPolicy
from tianshou_ext.errors import UsageError, require
from tianshou_ext.inference.ranges import policy_paths
from tianshou_ext.nets.distributions import distribution_for
from tianshou_ext.nets.encoders import Encoder
from tianshou_ext.plan.interface import Interface
from tianshou_ext.settings.declared import Values
from tianshou_ext.settings.own import Code
from tianshou_ext.spaces.actions import torch_dtype
from tianshou_ext.spaces.by_column import Labelled, Quantity, is_by_column
from tianshou_ext.spaces.masks import mask_size, split_mask
from tianshou_ext.spaces.observations import raw_paths, space_tree, zeros
from tianshou_ext.spaces.privileged import hidden_paths
from tianshou_ext.spaces.structured import ActionFormat
from tianshou_ext.store.archive import atomic_write, check_writable
from tianshou_ext.store.folder import COPY, folder_of
from tianshou_ext.store.policy_file import SavedPolicy, policy_file, warn_if_over_limits
from tianshou_ext.tree import Fields, Tree, leaves, rebuild

_EXAMPLE_ROWS = 3
_NOT_IN_A_NAME = re.compile(r"[^\w-]+")


def _has_numeric_labels(space: Space) -> bool:
    return isinstance(space, Labelled) and not space.is_text


def _numeric_label(space: Any, chosen: Tensor) -> Tensor:
    """Of a choice among a table's numbers. An index would pass for one of them."""
    return torch.tensor(space.labels, dtype=torch.float64)[chosen] if _has_numeric_labels(space) else chosen


def _no_action(space: Any) -> Tensor:
    """NaN, or for whole numbers one that is far outside the space."""
    space = Quantity() if _has_numeric_labels(space) else space
    if space.dtype.kind == "f":
        return torch.tensor(np.nan, dtype=torch_dtype(space.dtype))
    limits = np.iinfo(space.dtype)
    for value in (limits.min, limits.max):
        if not space.contains(np.full(space.shape, value, space.dtype)):
            return torch.tensor(value, dtype=torch_dtype(space.dtype))
    return torch.tensor(np.iinfo(np.int64).min)


def _where_faulty(faults: Tensor, instead: Tensor, usual: Tensor) -> Tensor:
    """In a type for which every ONNX Runtime has the operator."""
    wide = usual.dtype if usual.is_floating_point() else torch.int64
    chosen = torch.where(faults.reshape(-1, *[1] * (usual.ndim - 1)) > 0, instead.to(wide), usual.to(wide))
    return chosen.to(instead.dtype)


class _Graph(nn.Module):
    """Named inputs in, `action` and perhaps `next_state` out."""

    def __init__(
        self, saved: SavedPolicy, observation_space: Space, action_space: Space, format: ActionFormat | None
    ) -> None:
        """`action_space` is flat, and `format` says how it splits into the env's."""
        super().__init__()
        self.format = format
        self.policy = saved.policy
        self.action_space = action_space
        self.blank = zeros(space_tree(observation_space))
        self.paths = raw_paths(observation_space, "obs")
        hidden = hidden_paths(observation_space, saved.config.to_dict()["critic_only"])
        blanks = dict(zip(self.paths, leaves(self.blank), strict=True))
        self.examples = {path: blank for path, blank in blanks.items() if path not in hidden}
        self.hidden = {path: torch.from_numpy(blanks[path]) for path in hidden}
        self.outputs = raw_paths(format.structured, "action") if format else ["action"]
        has_own_mask = split_mask(self.blank, mask_size(action_space), batch_dims=0)[1] is not None
        if saved.needs_info and mask_size(action_space) and not has_own_mask:
            self.examples["action_mask"] = np.ones(mask_size(action_space), bool)

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        named = dict(zip(self.examples, tensors, strict=True))
        named |= {path: blank.expand(tensors[0].shape[0], *blank.shape) for path, blank in self.hidden.items()}
        action, *state = self.act(rebuild(self.blank, [named[path] for path in self.paths]), named)
        outputs = [action]
        if self.format is not None:
            parts = zip(self.format.split(action, torch.tensor), self.format.parts, strict=True)
            outputs = [value.to(torch_dtype(space.dtype)) for value, (_, space) in parts]
            outputs = [_numeric_label(space, x) for (_, space), x in zip(self.format.parts, outputs, strict=True)]
        if not (floats := [x.reshape(x.shape[0], -1) for x in tensors if x.is_floating_point()]):
            return *outputs, *state
        # A comparison, a clip or an argmax would turn a NaN into an action like any other.
        faults = torch.cat([((x - x) != 0).float() for x in floats], 1).sum(1)
        own = [space for _, space in self.format.parts] if self.format else [self.action_space]
        outputs = [_where_faulty(faults, _no_action(space), x) for space, x in zip(own, outputs, strict=True)]
        return *outputs, *(_where_faulty(faults, named["state"], x) for x in state)

    def split(self, obs: Tree, named: dict[str, Tensor]) -> tuple[Tree, Tensor | None]:
        obs, own = split_mask(obs, mask_size(self.action_space))
        mask = named.get("action_mask") if own is None else torch.cat(leaves(own), -1) != 0
        return obs, None if mask is None else mask | ~mask.any(-1, keepdim=True)

    def act(self, obs: Tree, named: dict[str, Tensor]) -> tuple[Tensor, ...]:
        raise NotImplementedError


class _SingleAgent(_Graph):
    """`state` is the memory, then the previous action and a flag that the episode has begun."""

    def __init__(self, saved: SavedPolicy) -> None:
        super().__init__(
            saved, saved.interface.observation_space, saved.interface.flat_actions(), saved.interface.action_format()
        )
        self.previous = previous = saved.interface.previous()
        self.state_sizes = [*saved.policy.memory_sizes().values()]
        if previous is not None and previous.reward:
            self.examples["reward"] = np.zeros((), np.float32)
        if self.state_sizes:
            self.state_sizes += [previous.action_size if previous is not None and previous.action else 0, 1]
            self.examples["state"] = np.zeros(sum(self.state_sizes), np.float32)
            self.outputs.append("next_state")
        self.one_hot = nn.Identity() if saved.policy.actions.is_box else Encoder(self.action_space)

    def act(self, obs: Tree, named: dict[str, Tensor]) -> tuple[Tensor, ...]:
        previous = self.previous
        inputs = {}
        actions = self.policy.actions
        if self.state_sizes:
            inputs["actor"], prev_action, begun = named["state"].split(self.state_sizes, 1)
        if previous is not None:
            parts = {"obs": obs} if previous.nests else cast(Fields, obs)
            parts |= {"prev_action": prev_action} if previous.action else {}
            obs = parts | ({"prev_reward": named["reward"].unsqueeze(1) * begun} if previous.reward else {})
        inputs["obs"], mask = self.split(obs, named)
        outputs = self.policy.compute(inputs | ({} if mask is None else {"mask": mask}))
        action = actions.tensor_to_env(outputs["act"])
        if not self.state_sizes:
            return (action,)
        state = [outputs["actor"], torch.ones_like(begun)]
        if self.state_sizes[1]:
            assert previous is not None
            taken = previous.action_map.unscaled(action, torch.tensor) if actions.is_box else self.one_hot(action)
            state.insert(1, taken.float())
        return action, torch.cat(state, 1)


class _OneOfSeveral(_Graph):
    policy: TeamPolicy

    def __init__(self, saved: SavedPolicy, position: int) -> None:
        assert isinstance(saved.policy, TeamPolicy)
        actions = saved.policy.team.agents[position]
        super().__init__(saved, saved.interface.observation_space[actions.name], actions.space, actions.format)
        self.position = position
        self.actions = actions

    def act(self, obs: Tree, named: dict[str, Tensor]) -> tuple[Tensor, ...]:
        obs, mask = self.split(obs, named)
        raw = self.policy.raw_action(self.position, obs)
        actions = self.actions
        split = self.actions.box_size
        parts = [self.policy.box_action(raw[:, :split])] if split else []
        if split and (warp := self.policy.actions.warp):
            own = warp.part(slice(actions.columns.start, actions.options.start))
            parts = [own.outward(parts[0], torch, torch.tensor)]
        if actions.counts:
            choices = distribution_for(spaces.MultiDiscrete(actions.counts))
            chosen = choices.sample(choices.params(raw[:, split:], mask), None)
            parts.append(chosen.to(parts[0].dtype) if split else chosen)
        return (actions.map.tensor_to_env(torch.cat(parts, -1)),)


def export(
    path: str | os.PathLike, out: str | os.PathLike | None = None, *, best: bool = False, encoder: Code | None = None
) -> list[Path]:
    """Write the policy to `out`, by default policy.onnx in the run folder, and return the files.

    For several agents there is one file per agent, with the agent's name added to `out`'s.
    """
    for module in ("onnx", "onnxscript"):
        require(module, "onnx")
    saved = SavedPolicy.read(source := policy_file(path, best), encoder=encoder)
    folder = folder_of(path)
    warn_if_over_limits(source, saved.excess)
    name = "best.onnx" if best else "copy.onnx" if Path(path).name == COPY else "policy.onnx"
    target = folder / name if out is None else Path(out)
    if target.is_file() and target.suffix.lower() != ".onnx":
        raise UsageError(f"{target} exists and is no .onnx file, so it is not overwritten. Choose another out.")
    check_writable(target)
    graphs: dict[Path, _Graph] = {} if saved.interface.agents else {target: _SingleAgent(saved)}
    for position, agent in enumerate(saved.interface.agents):
        stem = f"{target.stem}-{_NOT_IN_A_NAME.sub('_', agent).strip('_')[:50] or position}"
        while f"{stem}.onnx".casefold() in {file.name.casefold() for file in graphs}:  # Some file systems ignore case.
            stem += f"-{position}"
        graphs[target.with_name(f"{stem}.onnx")] = _OneOfSeveral(saved, position)
    paths = {key: saved.ranges[path] for key, path in policy_paths(saved.interface).items() if path in saved.ranges}
    for (file, graph), agent in zip(graphs.items(), saved.interface.agents or [""], strict=True):
        own = {
            name: {"low": low.tolist(), "high": high.tolist()}
            for (who, name), (low, high) in paths.items()
            if who == agent and name not in graph.hidden
        }
        about = {"algorithm": saved.algorithm, "step": saved.step, "training_range": own}
        _write(graph, file, about | _text_labels(saved.interface))
    return list(graphs)


def _text_labels(interface: Interface) -> Values:
    """What the indices of a table's categories stand for, by input and output."""
    sides = {"obs": interface.observation_space, "action": interface.action_space}
    parts = {f"{side}.{name}": own[name] for side, own in sides.items() if is_by_column(own) for name in own}
    labels = {name: part.labels for name, part in parts.items() if isinstance(part, Labelled) and part.is_text}
    return {"labels": labels} if labels else {}


def _write(graph: _Graph, file: Path, about: Values) -> None:
    examples = tuple(torch.from_numpy(np.stack([row] * _EXAMPLE_ROWS)) for row in graph.examples.values())
    with _quiet():
        program: Any = torch.onnx.export(
            graph.eval(),
            examples,
            input_names=list(graph.examples),
            output_names=graph.outputs,
            dynamic_shapes=(tuple({0: "batch"} for _ in examples),),
            dynamo=True,
            verbose=False,
        )
    program.model.metadata_props["tianshou_ext"] = json.dumps(about)
    model = program.model_proto
    for node in (model.graph, *model.graph.node, *(node for own in model.functions for node in own.node)):
        del node.metadata_props[:]  # Stack traces, with this machine's paths.
    with atomic_write(file) as stream:
        stream.write(model.SerializeToString())


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporter reports on its own internals, which a user can do nothing about."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logger.setLevel(level)
