"""The public surface of the package on the path, as plain data."""

import contextlib
import inspect
import io
import json
import re

import tianshou_ext as tx
from tianshou_ext.cli import main
from tianshou_ext.plan.plan import Plan
from tianshou_ext.plan.table import entry_for

ALGORITHMS = {
    "dqn": tx.DQN,
    "ppo": tx.PPO,
    "redq": tx.REDQ,
    "rnn-sac": tx.RNNSAC,
    "recurrent-ppo": tx.RecurrentPPO,
    "maddpg": tx.MADDPG,
    "mappo": tx.MAPPO,
}
MEMBERS = {
    "Agent": ["act", "act_batch", "reset"],
    "Progress": ["stop"],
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


def classic_values(algorithm, env):
    return json.loads(json.dumps(Plan.resolve(algorithm, env, {"recipe": "classic"}).values()))


def settings(name):
    defaults = classic_values(name, "no preset")
    envs = [env for patterns in entry_for(name).presets()["classic"] for env in patterns.split("|")]
    presets = {env: {k: v for k, v in classic_values(name, env).items() if v != defaults[k]} for env in envs}
    parts = {"constructor": ALGORITHMS[name].Learning, "from_spaces": ALGORITHMS[name].Config}
    return {"defaults": defaults, "presets": presets} | {key: list(part.hints()) for key, part in parts.items()}


def whole():
    algorithms = {name: settings(name) for name in ALGORITHMS}
    return {"signatures": signatures(), "commands": commands(), "algorithms": algorithms}
