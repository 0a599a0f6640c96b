"""The migration of state dicts. It needs the module that is to load one, so it runs then, and not as a file is read.

`load_state_dict` comes here too, since users save state dicts by themselves. So this module imports no algorithm.
"""

import re
from typing import Any

import torch
from torch import nn

from tianshou_ext.engine.optimizer import Optimizer
from tianshou_ext.tree import State

FORMAT_VERSION = 4
_EXTRA = "_extra_state"
_RENAMED_PROGRESS = {"luck": "td_noise", "advice_unit": "expert_scale", "advice_slips": "expert_is_noisy"}
_LATE_PAY_OFF = 2
_CENTERING_OFF = 2


def upgraded_state(saved: State, module: nn.Module) -> State:
    """A state dict in today's format. `module` is a policy, an algorithm, or one of Tianshou's wrappers around one."""
    state = dict(saved)
    for name, part in module.named_modules():
        if hasattr(part, "runner"):
            upgrade_in_place(state, f"{name}." if name else "", part)
    return state


def upgrade_in_place(state: State, prefix: str, module: nn.Module) -> None:
    """Bring the entries of a policy or an algorithm, which lie under `prefix`, to today's format."""
    extra = state.get(prefix + _EXTRA)
    if extra is None or "format" in extra:  # Formats 1 to 3 have no number, and differ only in what they lack.
        return
    saved = {name.removeprefix(prefix): state.pop(name) for name in list(state) if name.startswith(prefix)}
    saved[_EXTRA] = extra | {"format": FORMAT_VERSION}
    if "progress" in extra:
        _upgrade_algorithm(saved, module)
    else:
        _upgrade_policy(saved, module)
    state.update({prefix + name: value for name, value in saved.items()})


def _upgrade_policy(saved: State, policy: nn.Module) -> None:
    own = policy.state_dict()
    for name in own:
        if re.fullmatch(rf"normalizer\.parts\.\d+\.{_EXTRA}", name):
            _upgrade_standardizer(saved, own, name.removesuffix(_EXTRA))
    _add_agent_index(saved, policy, own)
    extra = saved[_EXTRA]
    extra["warp"] = extra.pop("focus", None)
    if "epsilon" in extra:
        extra["value_shift"] = extra.pop("value_centre", 0.0)
        extra.setdefault("value_scale", 1.0)


def _upgrade_standardizer(saved: State, own: State, part: str) -> None:
    """A part that passed unchanged had no entries. One without an origin added 1e-8 to its variance."""
    if part + _EXTRA not in saved:
        saved |= {part + name: own[part + name] for name in ("shift", "scale")}
        saved[part + _EXTRA] = own[part + _EXTRA] | {"active": False}
        return
    extra = saved[part + _EXTRA] | {"active": True, "pinned": False}
    if "origin" not in extra:
        extra |= {"origin": torch.zeros_like(extra["mean"]), "var": extra["var"] + 1e-8, "waiting": torch.zeros(0)}
    saved[part + _EXTRA] = extra


def _add_agent_index(saved: State, module: nn.Module, own: State) -> None:
    """Give a shared MADDPG actor that was not told its agent weights of 0 for that input, and its optimizer too."""
    actors: list[Any] = [part for part in module.modules() if type(part).__name__ == "GroupActor"]
    for actor in actors:
        agents = actor.identity.shape[-1]
        members, inputs, outputs = next(actor.mlp.parameters()).shape
        for name in saved.keys() & own.keys():
            shapes = [getattr(state[name], "shape", None) for state in (saved, own)]
            if agents and shapes == [(members, inputs - agents, outputs), (members, inputs, outputs)]:
                saved[name] = nn.functional.pad(saved[name], (0, 0, 0, agents))


def _upgrade_algorithm(saved: State, algorithm: Any) -> None:
    own = algorithm.state_dict()
    upgrade_in_place(saved, "policy.", algorithm.policy)
    _add_agent_index(saved, algorithm, own)
    extra = saved[_EXTRA]
    extra["progress"] = {_RENAMED_PROGRESS.get(name, name): value for name, value in extra["progress"].items()}
    _upgrade_value_scale(saved, own.get(f"popart.{_EXTRA}"))
    # Late pay used a fit that was never tested. It fits again, from the buffer and new episodes.
    late_pay = saved.pop(f"late_pay.{_EXTRA}", None)
    for name in (f"{stage}.{_EXTRA}" for stage in ("return_decomposition", "novelty", "hindsight")):
        if name in own:
            saved.setdefault(name, own[name])
    if (centering := f"centering.{_EXTRA}") in own:  # The old critics' values hold the whole reward.
        saved[centering] = own[centering] | {"mode": _CENTERING_OFF}
    if (noise := f"outside_noise.{_EXTRA}") in own:
        saved[noise] = own[noise] | {"off": True}
    if late_pay and late_pay["mode"] == _LATE_PAY_OFF and f"return_decomposition.{_EXTRA}" in own:
        saved[f"return_decomposition.{_EXTRA}"] |= {"mode": _LATE_PAY_OFF}


def _upgrade_value_scale(saved: State, fresh: State | None) -> None:
    """Four kinds of scaling became PopArt. The old scale, with a shift of 0, keeps the critics' meaning."""
    name = f"popart.{_EXTRA}"
    centred = saved.pop(f"centring.{_EXTRA}", None)
    stated = saved[_EXTRA].pop("scale", None)
    moments = [saved.pop(key) for key in list(saved) if re.match(r"(rewards|returns|agent_returns)\.", key)]
    scales = [_scale_of(own) for own in moments if own["count"]]
    if centred:
        saved[name] = {{"unit": "scale", "centre": "shift"}.get(key, key): value for key, value in centred.items()}
    elif fresh:
        scale = torch.tensor(stated or scales or 1.0, dtype=torch.float64)
        known = torch.full_like(fresh["known"], saved[_EXTRA]["progress"]["updates"] > 0)
        scale = scale.reshape(fresh["scale"].shape) if scale.numel() == known.numel() else fresh["scale"]
        saved[name] = fresh | {"scale": scale, "shift": torch.zeros_like(scale), "known": known}
    elif stated or scales:
        saved[name] = {}  # The critics were scaled and this algorithm's are not, which its loader refuses.


def _scale_of(moments: State) -> Any:
    mean = moments["mean"].abs()
    spread = moments["var"].sqrt().where(moments["var"] > 1e-12 * mean**2, 1.0)
    return torch.maximum(spread, mean / 1e6).tolist()


def aligned_moments(saved: State, algorithm: nn.Module) -> State:
    """`saved` with each optimizer's moments at the positions that their parameters have today.

    Moments are numbered in the order that the parameters had when they were saved, which is also the
    order of the parameters' own keys in the file.
    """
    place = {name: i for i, name in enumerate(saved)}
    names = dict[int, list[str]]()
    for name, parameter in algorithm.named_parameters(remove_duplicate=False):
        names.setdefault(id(parameter), []).append(name)
    aligned = dict(saved)
    for prefix, optimizer in algorithm.named_modules():
        if not isinstance(optimizer, Optimizer):
            continue
        places = [min(place.get(name, -1) for name in names[id(p)]) for p in optimizer.held]
        if -1 in places:  # The file does not fit, which its loader reports.
            continue
        then = [sorted(places).index(position) for position in places]
        for now, old in enumerate(then):
            for kind in ("mean", "square"):
                if f"{prefix}.{kind}_{old}" in saved:
                    aligned[f"{prefix}.{kind}_{now}"] = saved[f"{prefix}.{kind}_{old}"]
        if (extra := saved.get(f"{prefix}._extra_state")) and len(extra["inner"]["param_groups"]) == 1:
            moved = {then.index(old): state for old, state in extra["inner"]["state"].items() if old < len(then)}
            aligned[f"{prefix}._extra_state"] = extra | {"inner": extra["inner"] | {"state": moved}}
    return aligned
