"""Write docs/settings.md and tianshou_ext/settings/keywords.py from the settings' dataclasses: `make docs`."""

import json
import typing
from pathlib import Path

from tianshou_ext.plan.plan import Plan
from tianshou_ext.plan.run import MAY_BE_AUTO
from tianshou_ext.plan.table import ALGORITHMS
from tianshou_ext.settings.declared import Schedule, Settings, as_text, options

INTRO = """# Settings

<!-- Written by `make docs` from the config dataclasses. -->

Each setting is a keyword of `tx.train`, a flag (`--batch-size`) and a key in a config file. An empty
cell means that the algorithm lacks the setting. These are the classic defaults, which the
[auto recipe](recipes.md) and a preset may change:
`tianshou-ext train ALGORITHM ENV --help` shows the values in force.
"""

KEYWORDS_INTRO = '''"""For editors and the command's first check. Written by `make docs` from the settings."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, TypedDict

'''


def table(title: str, part: str) -> list[str]:
    plans = [
        Plan.resolve(name, "an env with no preset", {"recipe": "classic"}).with_run(recipe="auto")
        for name in ALGORITHMS
    ]
    configs = [getattr(plan, part) for plan in plans]
    lines = [f"## {title}", "", f"| setting | meaning | {' | '.join(ALGORITHMS)} |", "|---" * (len(plans) + 2) + "|"]
    for name in dict.fromkeys(name for config in configs for name in config.hints()):
        helps = [config.declarations()[name].help for config in configs if name in config.hints()]
        meaning = " / ".join(dict.fromkeys(helps))
        defaults = [as_text(getattr(config, name)) if name in config.hints() else "" for config in configs]
        lines.append(f"| `{name}` | {meaning} | {' | '.join(defaults)} |")
    return [*lines, ""]


def page() -> str:
    return "\n".join(
        [INTRO, *table("The run", "run"), *table("The algorithm (also keywords of `from_spaces`)", "config")]
    )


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
