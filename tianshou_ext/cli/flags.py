"""Flags for an algorithm's settings, derived from its config dataclasses."""

import contextlib
import dataclasses
import io
import re
import typing
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal, TypeVar

import tyro

from tianshou_ext.errors import UsageError
from tianshou_ext.settings.declared import Hint, Schedule, Values, as_text, options
from tianshou_ext.settings.groups import PURPOSES, grouped
from tianshou_ext.settings.names import AUTO, algorithms_with, check_setting_name

Parsed = TypeVar("Parsed")
_METAVARS = {bool: "true|false", int: "INT", float: "FLOAT", str: "TEXT", dict: "NAME=VALUE ...", type(None): "none"}


def parse(spec: Callable[..., Parsed], args: Sequence[str], prog: str) -> Parsed:
    """tyro's parser, with its complaints raised as one plain error."""
    if {"-h", "--help"} & set(args):
        tyro.cli(spec, args=["--help"], prog=prog)
    said = io.StringIO()
    try:
        with contextlib.redirect_stderr(said):
            return tyro.cli(spec, args=args, prog=prog)
    except SystemExit:
        lines = re.sub(r"\x1b\[[0-9;]*m|[─│╭╮╰╯]", "", said.getvalue()).splitlines()
        raise UsageError(" ".join(" ".join(lines[1:]).split())) from None


def _metavar(hint: Hint) -> str:
    if options(hint):
        return "|".join(map(_metavar, options(hint)))
    if typing.get_origin(hint) is Literal:
        return "|".join(typing.get_args(hint))
    return "STEP:VALUE ..." if hint == Schedule else _METAVARS.get(hint, "INT ...")


def _words(metavar: str) -> tyro.constructors.PrimitiveConstructorSpec:
    """A flag's words as one text, which `Settings` converts as it converts keywords and TOML."""
    return tyro.constructors.PrimitiveConstructorSpec(
        nargs="*",
        metavar=metavar,
        instance_from_str=" ".join,
        is_instance=lambda _: True,
        str_from_instance=lambda text: text.split(),
    )


def _named(args: Sequence[str]) -> list[str]:
    flags = [word[2:].partition("=")[0] for word in args if word.startswith("--") and word != "--help"]
    return [flag.replace("-", "_").removeprefix("no_") for flag in flags]


def stand_in(own: type, args: Sequence[str]) -> str:
    """An algorithm whose flags read `args`, while "auto" has not chosen."""
    found = algorithms_with(_named(args), list(typing.get_type_hints(own)))
    return "ppo" if "ppo" in found else found[0]


def flag_names(algorithm: str, own: type, args: Sequence[str]) -> set[str]:
    """The settings that `args` name. An unknown one is refused."""
    own_names = list(typing.get_type_hints(own))
    names = _named(args)
    for name in names:
        check_setting_name(algorithm, name, own_names)
    return set(names) - set(own_names)


def parse_settings(
    algorithm: str, defaults: Values, own: type[Parsed], args: Sequence[str], prog: str
) -> tuple[Parsed, Values]:
    """The command's `own` options, and the settings that `args` give. `defaults` are shown in the help."""
    from tianshou_ext.plan.run import MAY_BE_AUTO
    from tianshou_ext.plan.table import entry_for

    entry = entry_for(algorithm)
    own_names = list(typing.get_type_hints(own))
    hints = {name: hint for name, hint in entry.hints().items() if name not in own_names}
    given = flag_names(algorithm, own, args)
    forms = {name: entry.declarations()[name].form or _metavar(hint) for name, hint in hints.items()}
    forms |= {name: f"{forms[name]}|{AUTO}" for name in MAY_BE_AUTO}
    args, switches = _without_auto_compile(list(args))
    for i, word in enumerate(args):
        if word.startswith("--") and word != "--help":
            flag, equals, value = word[2:].partition("=")
            name = flag.replace("-", "_").removeprefix("no_")
            following = value if equals else args[i + 1] if args[i + 1 :] else "--"
            if hints.get(name) is bool and not following.startswith("--"):
                dashed = name.replace("_", "-")
                raise UsageError(f"--{dashed} takes no value. Write --{dashed} or --no-{dashed}.")
            if name in hints and hints[name] is not bool and following.startswith("--"):
                raise UsageError(f"--{flag} needs a value: {forms[name]}.")

    def field(name: str) -> tuple[str, Any, object]:
        described = tyro.conf.arg(help=entry.declarations()[name].help)
        if hints[name] is bool:
            return name, Annotated[bool, described], defaults[name] is True
        return name, Annotated[Any, _words(forms[name]), described], as_text(defaults[name])

    groups = grouped(hints)
    parts = []
    for purpose, names in groups.items():
        part = dataclasses.make_dataclass(purpose, map(field, names), namespace={"__doc__": PURPOSES[purpose]})
        parts.append((purpose, Annotated[part, tyro.conf.OmitArgPrefixes], dataclasses.field(default_factory=part)))
    spec = dataclasses.make_dataclass("Flags", parts, bases=(own,), namespace={"__doc__": own.__doc__})
    parsed = parse(spec, args, prog)
    values = {name: value for purpose in groups for name, value in vars(getattr(parsed, purpose)).items()}
    return parsed, {name: values[name] for name in given} | switches


def _without_auto_compile(args: list[str]) -> tuple[list[str], Values]:
    """--compile is a switch, which also takes this one value."""
    for words in (["--compile", AUTO], [f"--compile={AUTO}"]):
        for i in range(len(args)):
            if args[i : i + len(words)] == words:
                return args[:i] + args[i + len(words) :], {"compile": AUTO}
    return args, {}
