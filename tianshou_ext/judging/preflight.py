"""What the end of a run will need, tried before it trains."""

import contextlib
import dataclasses
import math
import os
import time
from typing import cast

from tianshou_ext.envs.logged import summed_up
from tianshou_ext.envs.several.parallel import AGENT_INFOS
from tianshou_ext.envs.several.seats import SEAT_INFO_KEYS
from tianshou_ext.errors import UsageError
from tianshou_ext.inference.evaluation import VERDICT
from tianshou_ext.judging.play.arena import open_arena
from tianshou_ext.judging.play.contest import NAMES
from tianshou_ext.judging.play.wrapping import check_same_wrappers
from tianshou_ext.judging.verdict import lacks_baseline
from tianshou_ext.plan.plan import Plan
from tianshou_ext.prepare.adapting import interface_of
from tianshou_ext.prepare.environment import open_env
from tianshou_ext.prepare.opponents import Opponents
from tianshou_ext.prepare.probing import PROBE_SHARE, probed
from tianshou_ext.spaces.joint import AGENT_INFO_KEYS
from tianshou_ext.tree import Tree, leaves

_BASELINE_STEPS = 200
_BASELINE_SECONDS = 1.0


def try_out(plan: Plan) -> None:
    """Refuse a baseline that cannot play, a held-out env that does not fit, or a cost that is never reported."""
    run = plan.run
    for who in leaves(cast(Tree, run.opponents)):
        if isinstance(who, str) and os.path.exists(who):
            check_same_wrappers(who, plan, f"The opponent {os.path.basename(who)}")
    _check_costs(plan, "info")
    if run.holds_out:
        _check_held_out_env(plan)
    if run.baseline is not None and run.gives_verdict and not lacks_baseline(plan):
        _try_baseline(plan)


def _check_costs(plan: Plan, where: str) -> None:
    """A cost that the env never reports would read as 0, and its limit as kept."""
    probe = probed(plan).probe if plan.run.limits else None
    if probe and probe.observed and (missing := probe.missing_costs(plan.run.limits)):
        ours = {AGENT_INFOS, *AGENT_INFO_KEYS, *SEAT_INFO_KEYS, *summed_up(plan.run.info_keys)}
        found = ", ".join(sorted(map(repr, probe.info_keys - ours))) or "nothing"
        raise UsageError(
            f"limits names {min(missing)!r}, but {where} never held it in {probe.steps:,} steps of random play. "
            f"It held {found}. Report a rare cost as 0 on other steps."
        )


def _check_held_out_env(plan: Plan) -> None:
    held_out = dataclasses.replace(plan.held_out(), probe=None)
    interfaces = []
    for own in (plan, held_out):
        with contextlib.closing(open_env(own, Opponents())) as env:
            interfaces.append(interface_of(own, env))
    try:
        interfaces[0].check_same(interfaces[1])
    except UsageError as error:
        raise UsageError(f"eval_env or eval_env_kwargs does not fit the training env. {error}") from None
    _check_costs(held_out, "the held-out env's info")


def _try_baseline(plan: Plan) -> None:
    run = plan.run
    name = "The rule in start_from" if run.baseline is run.rule else NAMES["baseline"]
    most = min(_BASELINE_STEPS, run.steps // (50 if run.is_live else 10))
    with open_arena(plan.held_out(), 1, (run.seed, VERDICT), at_once=1) as arena:
        until = time.monotonic() + min(_BASELINE_SECONDS, PROBE_SHARE * (run.max_seconds or math.inf))
        arena.clipped.add(name)  # It gets that warning when it plays in earnest.
        arena.play(
            arena.player(run.baseline, name), name, [0], max_steps=lambda n: n >= most or time.monotonic() > until
        )
