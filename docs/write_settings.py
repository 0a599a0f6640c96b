"""Write docs/settings.md and tianshou_ext/settings/keywords.py from the settings' dataclasses: `make docs`."""

import json
import typing
from pathlib import Path

from tianshou_ext.plan.plan import Plan
from tianshou_ext.plan.run import MAY_BE_AUTO
from tianshou_ext.plan.table import ALGORITHMS
from tianshou_ext.settings.declared import Schedule, Settings, as_text, options
from tianshou_ext.settings.groups import ADVANCED, PURPOSES, grouped

INTRO = """# Settings

<!-- Written by `make docs` from the config dataclasses. -->

Each setting is a keyword of `tx.train`, a flag (`--batch-size`) and a key in a config file. You need none of them. The
first tables have those that you may want, and the rest are [advanced](#advanced).
`tianshou-ext train ALGORITHM ENV --help` shows the values in force for your env.
"""

ADVANCED_INTRO = """## Advanced

The [auto recipe](recipes.md) chooses most of these. The tables give the values of `recipe="classic"`, where no preset
applies. An empty cell means that the algorithm lacks the setting.
"""

KEYWORDS_INTRO = '''"""For editors and the command's first check. Written by `make docs` from the settings."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, TypedDict

'''


def classic_plans() -> list[Plan]:
    return [Plan.resolve(name, "an env with no preset", {"recipe": "classic"}) for name in ALGORITHMS]


def meaning(name: str) -> str:
    declared = [entry.declarations() for entry in ALGORITHMS.values()]
    return " / ".join(dict.fromkeys(own[name].help for own in declared if name in own))


def defaults(name: str, plans: list[Plan]) -> list[str]:
    values = [plan.values() | dict.fromkeys(plan.open, "auto") | {"recipe": "auto"} for plan in plans]
    return [as_text(own[name]) if name in own else "" for own in values]


def common_table(purpose: str, names: list[str], plans: list[Plan]) -> list[str]:
    lines = [f"## {PURPOSES[purpose].rstrip('.')}", "", "| setting | meaning | default |", "|---|---|---|"]
    for name in names:
        values = set(defaults(name, plans))
        default = "from the recipe" if name == "gamma" else values.pop() if len(values) == 1 else "by algorithm"
        lines.append(f"| `{name}` | {meaning(name)} | {default} |")
    return [*lines, ""]


def advanced_table(title: str, names: list[str], plans: list[Plan]) -> list[str]:
    lines = [f"### {title}", "", f"| setting | meaning | {' | '.join(ALGORITHMS)} |", "|---" * (len(plans) + 2) + "|"]
    return [*lines, *(f"| `{name}` | {meaning(name)} | {' | '.join(defaults(name, plans))} |" for name in names), ""]


def page() -> str:
    plans = classic_plans()
    groups = grouped(dict.fromkeys(name for entry in ALGORITHMS.values() for name in entry.hints()))
    advanced = groups.pop(ADVANCED)
    of_runs = [name for name in advanced if any(name in plan.run.hints() for plan in plans)]
    of_algorithms = [name for name in advanced if name not in of_runs]
    lines = [INTRO, *(line for purpose, names in groups.items() for line in common_table(purpose, names, plans))]
    lines += [ADVANCED_INTRO, *advanced_table("Of the run", of_runs, plans)]
    lines += advanced_table("Of the algorithm (also keywords of `from_spaces`)", ["gamma", *of_algorithms], plans)
    return "\n".join(lines)


def annotation(hint: object) -> str:
    if options(hint):
        return " | ".join(map(annotation, options(hint)))
    if typing.get_origin(hint) is typing.Literal:
        return f"Literal{json.dumps(typing.get_args(hint))}"
    wider = {Schedule: "Sequence[tuple[int, float]]", tuple[int, ...]: "Sequence[int]", dict: "Mapping[str, object]"}
    if hint not in wider and typing.get_origin(hint):
        return "Sequence[object]" if typing.get_origin(hint) is tuple else "Callable[..., object]"
    return (wider | {type(None): "None"}).get(hint) or hint.__name__


def keyword_lines(parts: list[type[Settings]], leave_out: tuple[str, ...] = ()) -> list[str]:
    fields = {name: (hint, part) for part in parts for name, hint in part.hints().items() if name not in leave_out}
    or_auto = ' | Literal["auto"]'
    return [
        f'    {name}: {annotation(hint)}{or_auto * (name in MAY_BE_AUTO)}\n    """{part.declarations()[name].help}"""'
        for name, (hint, part) in fields.items()
    ]


def keywords() -> str:
    configs, runs = zip(*((entry.algorithm.Config, entry.run) for entry in ALGORITHMS.values()), strict=True)
    lines = [KEYWORDS_INTRO, "class _AlgorithmSettings(TypedDict, total=False):", *keyword_lines(configs)]
    lines += ["\n\nclass AlgorithmKeywords(_AlgorithmSettings, total=False):", "    gradient_steps: int"]
    lines += keyword_lines(runs[:1], tuple(runs[0].hints().keys() - {"recipe"}))
    lines += ["\n\nclass TrainKeywords(_AlgorithmSettings, total=False):", *keyword_lines(runs, ("out",))]
    lines += ["    out: str | os.PathLike | None", "\n\nSETTINGS = {"]
    lines += [f'    "{name}": {json.dumps(list(entry.hints()))},' for name, entry in ALGORITHMS.items()]
    return "\n".join([*lines, "}", ""])


if __name__ == "__main__":
    Path(__file__).parent.with_name("tianshou_ext").joinpath("settings", "keywords.py").write_text(keywords(), "utf-8")
    Path(__file__).with_name("settings.md").write_text(page(), "utf-8")
