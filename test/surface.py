"""The public surface of the package on the path, as plain data."""

import contextlib
import inspect
import io
import re

import tianshou_ext as tx
from tianshou_ext.cli import main

ALGORITHMS = {
    "dqn": tx.DQN,
    "ppo": tx.PPO,
    "redq": tx.REDQ,
    "rnn-sac": tx.RNNSAC,
    "recurrent-ppo": tx.RecurrentPPO,
    "maddpg": tx.MADDPG,
}
MEMBERS = {
    "Agent": ["act", "reset"],
    "Run": ["metrics"],
    "FastCollector": ["collect", "reset_env", "state_dict", "load_state_dict"],
    "RecurrentNet": ["forward", "unroll", "step"],
    "DQN": ["update_target"],
    "DQNPolicy": ["set_eps_training", "compute_action"],
}


def parameters(function):
    """name: [position or None, kind, default]"""
    found = {}
    for position, (name, parameter) in enumerate(inspect.signature(function).parameters.items()):
        default = "required" if parameter.default is parameter.empty else repr(parameter.default)
        if parameter.kind is parameter.VAR_KEYWORD:
            found["**"] = [None, "keywords", ""]
        elif parameter.kind is not parameter.VAR_POSITIONAL:
            keyword_only = parameter.kind is parameter.KEYWORD_ONLY
            found[name] = [None if keyword_only else position, parameter.kind.name, default]
    return found


def signatures():
    found = {}
    for name in tx.__all__:
        value = getattr(tx, name)
        is_error = isinstance(value, type) and issubclass(value, Exception)
        found[name] = parameters(value) if callable(value) and not is_error else {}
        members = MEMBERS.get(name, [])
        if value in ALGORITHMS.values():
            members = [*members, "from_spaces", "update", *(["td_errors"] if "PPO" not in name else [])]
        found |= {f"{name}.{member}": parameters(getattr(value, member)) for member in members}
    return found


def flags(*command):
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        main([*command, "--help"])
    return sorted(set(re.findall(r"(?<![\w-])--[a-z][a-z0-9-]*[a-z0-9]", text.getvalue())))


def commands():
    found = {name: flags(name) for name in ("resume", "eval", "record", "export", "plot")}
    return found | {f"{verb} {name}": flags(verb, name) for verb in ("train", "sweep") for name in ALGORITHMS}
