"""The user's own module in place of the built-in encoder."""

from collections.abc import Callable, Iterator
from typing import Any, Self, cast

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from tianshou_ext.errors import UsageError
from tianshou_ext.settings.references import call_problem
from tianshou_ext.spaces.masks import MASK_KEYS
from tianshou_ext.spaces.observations import ExtendedSpace, children, space_tree, under_own_keys, zeros
from tianshou_ext.tree import Fields, SpaceTree, State, Tree, leaves, map_nested, tree_map

_MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))


class OwnEncoder(nn.Module):
    """Shows the module a batch in the env's own structure, without a flat action mask.

    It is in training mode only while a loss's gradient flows through it, so acting and targets use
    running statistics and no dropout. The previous action and reward bypass it.
    """

    def __init__(self, make: Callable[[Space], nn.Module], observation_space: Space, tree: SpaceTree) -> None:
        """`tree` holds the spaces that the networks get."""
        super().__init__()
        whole = space_tree(observation_space)
        matches = [part for part in whole.values() if part is tree or part == tree] if isinstance(whole, dict) else []
        self._bare = None
        if matches:  # With its mask taken out, a single entry comes without its dict.
            self._bare = next(
                key for key, part in cast(Fields, whole).items() if part is matches[0] and key not in MASK_KEYS
            )
            tree = {self._bare: tree}
        own = observation_space.own if isinstance(observation_space, ExtendedSpace) else observation_space
        self._nested = own is not observation_space and not isinstance(own, spaces.Dict)
        names = {"obs"} if self._nested else set(cast(Fields, space_tree(own)) if isinstance(tree, dict) else ())
        self._bypassing = [key for key in tree if key not in names] if isinstance(tree, dict) else []
        self.space = own
        inner = cast(Fields, tree)["obs"] if self._nested else tree
        self._ranks = tree_map(lambda part: len(part.shape), inner)
        if problem := call_problem(make, own):
            raise UsageError(f"encoder is called with the observation space alone: {problem}.")
        self.module = make(_space_like(own, inner))
        if not isinstance(self.module, nn.Module):
            raise UsageError(f"encoder must return a torch.nn.Module, not {type(self.module).__name__}.")
        self.out_size = self._width(inner) + sum(cast(Fields, tree)[key].shape[0] for key in self._bypassing)

    @torch.no_grad()
    def _width(self, tree: SpaceTree) -> int:
        rows = tree_map(lambda x: torch.from_numpy(np.stack([x] * 2)), zeros(tree))
        try:
            features = self._features(rows)
        except Exception as error:
            raise UsageError(f"The encoder fails on a batch of 2 observations of {self.space}: {error!r}.") from error
        if not isinstance(features, Tensor) or features.ndim != 2 or len(features) != 2:
            gave = tuple(features.shape) if isinstance(features, Tensor) else type(features).__name__
            raise UsageError(f"The encoder must give [batch, features], but for a batch of 2 it gave {gave}.")
        return features.shape[1]

    def _features(self, rows: Tree) -> Tensor:
        if self.training and torch.is_grad_enabled():
            self.module.train(True)
            for part in _frozen_parts(self.module):  # Or their running statistics would move.
                part.eval()
        elif self.module.training:
            self.module.train(False)
        return self.module(under_own_keys(self.space, tree_map(_computable, rows)))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`to` also moves the tensors that the user's modules hold as plain attributes."""
        for module in self.module.modules():
            for name, value in _plain_attributes(module).items():
                setattr(module, name, map_nested(lambda x: fn(x) if isinstance(x, Tensor) else x, value))
        return super()._apply(fn, recurse)

    def forward(self, obs: Tree, members: Tensor | None = None) -> Tensor:
        obs = {self._bare: obs} if self._bare else obs
        own = tree_map(lambda _, x: x, self._ranks, obs["obs"] if self._nested else obs)
        first = leaves(own)[0]
        rank = leaves(self._ranks)[0]
        lead = first.shape[: first.ndim - rank]
        features = self._features(tree_map(lambda x: x.flatten(0, len(lead) - 1), own)).unflatten(0, lead)
        return torch.cat([features, *(obs[key] for key in self._bypassing)], -1) if self._bypassing else features


def _frozen_parts(module: nn.Module) -> Iterator[nn.Module]:
    if {parameter.requires_grad for parameter in module.parameters()} == {False}:
        yield module
    else:
        yield from (part for child in module.children() for part in _frozen_parts(child))


def _computable(x: Tensor) -> Tensor:
    wide_unsigned = x.dtype in (torch.uint16, torch.uint32, torch.uint64)
    return x.float() if x.is_floating_point() else x.long() if wide_unsigned else x


def _space_like(space: Space, tree: Any) -> Space:
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return tree
    parts: list[Any] = [(key, _space_like(part, tree[name])) for name, key, part in children(space) if name in tree]
    return spaces.Dict(parts) if isinstance(space, spaces.Dict) else spaces.Tuple(part for _, part in parts)


def own_modules(network: nn.Module) -> set[nn.Module]:
    """The modules in the user's encoders. Their weights may be pretrained, so nothing initialises them again."""
    return {part for module in network.modules() if isinstance(module, OwnEncoder) for part in module.modules()}


def _holds_arrays(value: object) -> bool:
    """Whether it is a tensor or an array, or a list, tuple or dict of nothing else."""
    if type(value) in (list, tuple, dict):
        parts = list(value.values() if isinstance(value, dict) else cast(list, value))
        return bool(parts) and all(map(_holds_arrays, parts))
    if isinstance(value, np.ndarray):
        return not value.dtype.hasobject
    return isinstance(value, Tensor) and not isinstance(value, nn.Parameter)


def _plain_attributes(module: nn.Module) -> State:
    """The attributes that hold tensors or arrays, and that torch does not track."""
    return {
        name: value for name, value in vars(module).items() if name not in _MODULE_ATTRIBUTES and _holds_arrays(value)
    }


def _loose_places(network: nn.Module) -> Iterator[tuple[str, nn.Module, str]]:
    own = own_modules(network)
    for path, module in network.named_modules(remove_duplicate=False):
        if module in own:
            unsaved = dict(module.named_buffers(recurse=False)).keys() - module.state_dict().keys()
            yield from ((f"{path}.{name}", module, name) for name in (*_plain_attributes(module), *sorted(unsaved)))


def loose_tensors(network: nn.Module) -> State:
    """The tensors in the user's encoders that a state dict leaves out, such as a plain attribute's."""
    return {key: getattr(module, name) for key, module, name in _loose_places(network)}


def restore_loose_tensors(network: nn.Module, saved: State) -> None:
    device = next(network.parameters()).device
    for key, module, name in list(_loose_places(network)):
        if key in saved:
            setattr(module, name, map_nested(lambda x: x.to(device) if isinstance(x, Tensor) else x, saved[key]))
