"""Write docs/settings.md from the config dataclasses: `make docs`."""

from pathlib import Path

from tianshou_ext.cli.flags import as_text
from tianshou_ext.runs.plan import Plan
from tianshou_ext.runs.table import ALGORITHMS

INTRO = """# Settings

<!-- Written by `make docs` from the config dataclasses. -->

Each setting is a keyword of `tx.train`, a flag (`--batch-size`) and a key in a config file. An empty
cell means that the algorithm lacks the setting. A preset may change these defaults:
`tianshou-ext train ALGORITHM ENV --help` shows the values in force.
"""


def table(title: str, part: str) -> list[str]:
    plans = [Plan.resolve(name, "an env with no preset", {}) for name in ALGORITHMS]
    configs = [getattr(plan, part) for plan in plans]
    lines = [f"## {title}", "", f"| setting | meaning | {' | '.join(ALGORITHMS)} |", "|---" * (len(plans) + 2) + "|"]
    for name in dict.fromkeys(name for config in configs for name in config.hints()):
        helps = [config.__dataclass_fields__[name].metadata["help"] for config in configs if name in config.hints()]
        meaning = " / ".join(dict.fromkeys(helps))
        defaults = [as_text(getattr(config, name)) if name in config.hints() else "" for config in configs]
        lines.append(f"| `{name}` | {meaning} | {' | '.join(defaults)} |")
    return [*lines, ""]


def page() -> str:
    return "\n".join(
        [INTRO, *table("The run", "run"), *table("The algorithm (also keywords of `from_spaces`)", "config")]
    )


if __name__ == "__main__":
    Path(__file__).with_name("settings.md").write_text(page(), "utf-8")
