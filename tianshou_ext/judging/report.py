"""One HTML file that shows a colleague whether an agent is any good, and what it does."""

import os
from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import cast

import jinja2
import numpy as np

from tianshou_ext.envs.logged import UNASKED, is_number, summed_up
from tianshou_ext.envs.make import EnvSource
from tianshou_ext.envs.several.parallel import AGENT_INFOS
from tianshou_ext.errors import UsageError
from tianshou_ext.inference.evaluation import VERDICT, check_episodes, evaluation_plan
from tianshou_ext.judging import pictures
from tianshou_ext.judging.arena import Played, open_arena
from tianshou_ext.judging.comparison import UNPAIRED, comparison_of, ignores_seed
from tianshou_ext.judging.fields import columns, images
from tianshou_ext.judging.lineups import Trained
from tianshou_ext.judging.responses import responses
from tianshou_ext.judging.verdict import NAMES, Hearing
from tianshou_ext.settings.declared import as_text
from tianshou_ext.settings.own import Code
from tianshou_ext.store.archive import atomic_write, check_writable
from tianshou_ext.store.config_file import read_config
from tianshou_ext.store.folder import CONFIG, Run

_MOST_PICTURES, _MOST_ACTIONS, _FIELDS_PER_ACTION = 9, 4, 3
_WORDS = {"baseline": "the baseline", "constant": "the best constant action", "random": "random play"}


def report(
    path: str | os.PathLike,
    out: str | os.PathLike | None = None,
    *,
    env: EnvSource | None = None,
    baseline: object = None,
    episodes: int = 50,
    env_kwargs: Mapping[str, object] | None = None,
    log_info: Sequence[str] = (),
    encoder: Code | None = None,
    wrappers: Sequence[object] | None = None,
    opponents: object = None,
) -> Path:
    """Write one self-contained page, by default report.html in the run folder. Every player plays `episodes`."""
    run = Run(path)
    check_episodes(episodes, 0)
    target = run.path / "report.html" if out is None else Path(out)
    if target.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"report writes a web page, so {target} must end with .html.")
    again = {"env": env, "env_kwargs": env_kwargs, "log_info": log_info, "encoder": encoder, "wrappers": wrappers}
    plan = evaluation_plan(path, again | {"opponents": opponents, "baseline": baseline, "verdict_episodes": episodes})
    check_writable(target)
    with open_arena(plan, plan.run.eval_envs, (plan.run.seed, VERDICT)) as arena:
        hearing = Hearing(run, arena)
        hearing.hear_everyone()
        comparison = comparison_of(arena, dict(hearing.played), [UNPAIRED] * ignores_seed(arena, hearing.seeds[0]))
        verdict = hearing.verdict()
        shown = {
            name: arena.play(hearing.players[name], NAMES.get(name, name), hearing.seeds[:1], whole=True)
            for name in ("agent", verdict.against)
        }
        agent, trace = cast(Trained, hearing.players["agent"]).agent, shown["agent"].traces[0]
        infos = [info.get(AGENT_INFOS, info) for info in trace.infos]
        moved = list(responses(agent, trace.observations, infos, _FIELDS_PER_ACTION).values())[:_MOST_ACTIONS]
    keys = [summed_up([key]).get(key, (key,))[0] for key in (*plan.run.info_keys, *UNASKED)]
    telling = [response.field for own in moved for response in own]
    config = read_config(run.path / CONFIG)
    page = jinja2.Environment(autoescape=True).from_string(
        (resources.files(__package__) / "report.html").read_text("utf-8")
    )
    with pictures.plain_text():
        text = page.render(
            title=f"{run.path.resolve().name}: {plan.algorithm} after {hearing.metrics['step'][-1]:,.0f} steps",
            verdict=verdict,
            episodes=episodes,
            rows=comparison.rows(),
            notes=comparison.notes,
            differences=[
                pictures.differences(comparison, name, _WORDS[name]) for name in comparison if name != "agent"
            ],
            curve=pictures.curve(hearing.metrics, verdict.scores, plan.run.score),
            rival=_WORDS[verdict.against],
            episode=_episode(shown, keys, telling),
            remembers=bool(agent.policy.memory_sizes()),
            responses=[pictures.response(response) for own in moved for response in own],
            settings=[(name, as_text(value)) for name, value in config.items() if name != "format"],
        )
    with atomic_write(target) as file:
        file.write(text.encode("utf-8", "replace"))
    return target


def _episode(
    shown: dict[str, Played], keys: list[str], telling: list[str]
) -> list[tuple[str, list[pictures.Picture], int]]:
    """Each heading, its pictures, and how many were left out. The fields that move the actions come first."""
    groups: dict[str, dict[str, dict[str, np.ndarray]]] = {}
    for name, played in shown.items():
        (trace,), (episode,) = played.traces, played.episodes
        infos = [
            {key: info[key] for key in keys if is_number(info.get(key))} for info in (*trace.infos[1:], episode.info)
        ]
        own = {
            "What it earned": {"reward": np.array(episode.rewards), "reward so far": np.cumsum(episode.rewards)},
            "What it did": columns(trace.actions, "action"),
            "What it saw": columns(trace.observations, "obs"),
            "What the env reported": columns(infos, "info"),
        }
        for heading, series in own.items():
            for field, values in series.items():
                groups.setdefault(heading, {}).setdefault(field, {})[name] = values
    sections = []
    for heading, fields in groups.items():
        first = sorted(fields, key=lambda field: (field not in telling, not np.nanstd(fields[field].get("agent", [0]))))
        chosen = [field for field in fields if field in first[:_MOST_PICTURES]]
        sections.append(
            (heading, [pictures.series(field, fields[field]) for field in chosen], len(fields) - len(chosen))
        )
    frames = [
        pictures.frames(f"{field}, for the {name}", stack)
        for name, played in shown.items()
        for field, stack in list(images(played.traces[0].observations, "obs").items())[:2]
    ]
    return [*sections, ("The images that it saw", frames, 0)]
