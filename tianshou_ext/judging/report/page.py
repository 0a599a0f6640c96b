"""One HTML file that shows a colleague whether an agent is any good, and what it does."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import cast

import jinja2
import numpy as np

from tianshou_ext.envs.copies import shared_copies
from tianshou_ext.envs.logged import UNASKED, is_number, summed_up
from tianshou_ext.envs.make import EnvSource
from tianshou_ext.envs.several.parallel import AGENT_INFOS
from tianshou_ext.errors import UsageError
from tianshou_ext.inference.agent import load_opponent
from tianshou_ext.inference.evaluation import check_episodes, evaluation_plan
from tianshou_ext.inference.observed import read_observed
from tianshou_ext.judging.comparison import comparison_of
from tianshou_ext.judging.estimate import verdict_from_logs
from tianshou_ext.judging.fields import columns, images
from tianshou_ext.judging.play.arena import Pairing, Played
from tianshou_ext.judging.play.contest import Allowance
from tianshou_ext.judging.play.players import Trained
from tianshou_ext.judging.play.words import number
from tianshou_ext.judging.report import pictures
from tianshou_ext.judging.report.from_logs import log_sections
from tianshou_ext.judging.report.responses import responses
from tianshou_ext.judging.verdict import FinalEvaluation, arenas_for, lacks_baseline
from tianshou_ext.logs.learnt import names_logs
from tianshou_ext.plan.plan import Plan
from tianshou_ext.settings.declared import Values, as_text
from tianshou_ext.settings.own import Code
from tianshou_ext.settings.public import shown_settings
from tianshou_ext.store.archive import atomic_write, check_writable
from tianshou_ext.store.config_file import CONFIG, read_config
from tianshou_ext.store.folder import Run, folder_of
from tianshou_ext.store.policy_file import policy_file, read_policy
from tianshou_ext.store.race_file import Race
from tianshou_ext.store.simulator_file import read_simulator
from tianshou_ext.store.verdict_file import Finding

_MOST_PICTURES = 9
_MOST_ACTIONS = 4
_FIELDS_PER_ACTION = 3
_MOST_STEPS_SHOWN = 2000
_IN_EVERY_REPORT = (b"img-src data:; style-src 'unsafe-inline'", b'<p class="verdict ')


def _check_target(target: Path) -> None:
    if target.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"report writes a web page, so {target} must end with .html.")
    if target.is_file() and (page := target.read_bytes()) and not all(mark in page for mark in _IN_EVERY_REPORT):
        raise UsageError(f"{target} exists and is no report, so it is not overwritten. Choose another out.")


def _why_delivered(run: Run, policy: str) -> Finding | None:
    found = run.verdict.findings if run.verdict and run.verdict.policy == policy else []
    return next((finding for finding in found if finding.name in ("collapsed", "no_plain_gain")), None)


@shared_copies(only_simulators=True)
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
    run = Run(folder_of(path))
    policy = policy_file(path).name
    check_episodes(episodes, 0)
    target = run.path / "report.html" if out is None else Path(out)
    _check_target(target)
    again = {"env": env, "env_kwargs": env_kwargs, "log_info": log_info, "encoder": encoder, "wrappers": wrappers}
    plan = evaluation_plan(path, again | {"opponents": opponents, "baseline": baseline, "verdict_episodes": episodes})
    check_writable(target)
    if lacks_baseline(plan):
        raise UsageError(
            f"This run's baseline {plan.run.baseline} cannot be imported. Give it again as baseline=, or give "
            'baseline="none" for a report without it.'
        )
    config = read_config(run.path / CONFIG)
    with pictures.plain_text():
        if plan.only_simulates:
            verdict = verdict_from_logs(run.path, plan, policy, plan.run.baseline is not None, chooses=False)
            found = [*filter(None, [_why_delivered(run, policy)]), *verdict.findings]
            sections: Values = {"verdict": dataclasses.replace(verdict, findings=found)}
            sections["curve"] = pictures.curve(run.metrics(), {}, "", plan.run.score)
        else:
            as_trained = not (env_kwargs or config.get("eval_env_kwargs")) and plan.env_name == config.get("env")
            sections = _played_sections(run, plan, policy, episodes, as_trained)
        if names_logs(config.get("env")):
            agent = load_opponent(str(run.path / policy), plan.values()["encoder"])
            sections["logs"] = log_sections(read_simulator(run.path), agent)
    page = jinja2.Environment(autoescape=True).from_string(
        (resources.files(__package__) / "page.html").read_text("utf-8")
    )
    shown = shown_settings(config).items()
    text = page.render(
        title=f"{run.path.resolve().name}: {plan.algorithm} after {read_policy(path)['step']:,} steps",
        race=Race.read(run.path),
        number=number,
        settings=[(name, as_text(value)) for name, value in shown if name not in ("format", "record")],
        **sections,
    )
    with atomic_write(target) as file:
        file.write(text.encode("utf-8", "replace"))
    return target


def _played_sections(run: Run, plan: Plan, policy: str, episodes: int, as_trained: bool) -> Values:
    """Those for which the agent and its yardsticks play the env."""
    evaluation = FinalEvaluation(run, plan, Allowance())
    with arenas_for(plan) as next_arena:
        evaluation.choose_constant(next_arena())
        contest = evaluation.begin(next_arena(), policy, episodes, plan.run.baseline is not None)
        contest.play_up_to(episodes)
        contest.weigh_data(read_observed(run.path, contest.arena.fields), as_trained)
        comparison = comparison_of(contest)
        standing = evaluation.standing(contest, 0.95)
        verdict = evaluation.verdict(standing, policy, _why_delivered(run, policy), signed=True)
        contest.cutoff.length = min(contest.cutoff.length, _MOST_STEPS_SHOWN)
        last = contest.play_round(1, whole=True)
        shown = {name: last[name] for name in ("agent", verdict.against)}
        agent = cast(Trained, contest.players["agent"]).agent
        trace = shown["agent"].traces[0]
        infos = [info.get(AGENT_INFOS, info) for info in trace.infos]
        moved = list(responses(agent, trace.observations, infos, _FIELDS_PER_ACTION).values())[:_MOST_ACTIONS]
    keys = [summed_up([key]).get(key, (key,))[0] for key in (*plan.run.info_keys, *UNASKED)]
    others = [name for name in comparison if name != "agent"]
    return {
        "verdict": verdict,
        "episodes": episodes,
        "rows": comparison.rows(),
        "notes": comparison.notes,
        "differences": [pictures.differences(comparison, name, standing.who(name)) for name in others],
        "curve": pictures.curve(evaluation.metrics, verdict.scores, verdict.against, plan.run.score),
        "rival": standing.who(verdict.against),
        "paired": contest.pairing is not Pairing.NONE,
        "same_start": len({played.traces[0].start for played in shown.values()}) == 1,
        "has_intervals": not comparison.repeating and episodes > 1,
        "episode": _episode(shown, keys, [response.field for own in moved for response in own]),
        "remembers": bool(agent.policy.memory_sizes()),
        "responses": [pictures.response(response) for own in moved for response in own],
    }


def _episode(
    shown: dict[str, Played], keys: list[str], telling: list[str]
) -> list[tuple[str, list[pictures.Picture], int]]:
    """Each heading, its pictures, and how many were left out. The fields that move the actions come first."""
    groups: dict[str, dict[str, dict[str, np.ndarray]]] = {}
    for name, played in shown.items():
        (trace,) = played.traces
        (episode,) = played.episodes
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
