"""What the end of a run will need, tried before it trains."""

import math
import os
import time
from typing import cast

from tianshou_ext.errors import UsageError
from tianshou_ext.inference.evaluation import VERDICT
from tianshou_ext.judging.arena import Arena, open_arena
from tianshou_ext.judging.contest import NAMES
from tianshou_ext.judging.limits import missing_costs
from tianshou_ext.judging.verdict import lacks_baseline
from tianshou_ext.judging.wrapping import check_same_wrappers
from tianshou_ext.plan.description import PROBES_SHARE
from tianshou_ext.plan.plan import Plan
from tianshou_ext.tree import Tree, leaves

_BASELINE_STEPS, _BASELINE_SECONDS = 200, 1.0


def try_out(plan: Plan) -> None:
    """Refuse a baseline that cannot play, a held-out env that does not fit, or a cost that is never reported."""
    run, stream = plan.run, (plan.run.seed, VERDICT)
    for who in leaves(cast(Tree, run.opponents)):
        if isinstance(who, str) and os.path.exists(who):
            check_same_wrappers(who, plan, f"The opponent {os.path.basename(who)}")
    has_baseline = run.baseline is not None and run.gives_verdict and not lacks_baseline(plan)
    if not (has_baseline or run.limits or run.holds_out):
        return
    until, interface = time.monotonic() + PROBES_SHARE * (run.max_seconds or math.inf), None
    if run.holds_out:
        with open_arena(plan, 1, stream) as arena:
            interface = arena.interface
            _find_costs(arena, until, "info")
    with open_arena(plan.held_out(), 1, stream) as arena:
        if interface is not None:
            try:
                interface.check_same(arena.interface)
            except UsageError as error:
                raise UsageError(f"eval_env or eval_env_kwargs does not fit the training env. {error}") from None
        _find_costs(arena, until, "the held-out env's info" if run.holds_out else "info")
        if has_baseline:
            until, most = min(until, time.monotonic() + _BASELINE_SECONDS), min(_BASELINE_STEPS, run.steps // 10)
            name = "The rule in start_from" if run.baseline is run.rule else NAMES["baseline"]
            arena.clipped.add(name)  # It gets that warning when it plays in earnest.
            arena.play(
                arena.player(run.baseline, name), name, [0], max_steps=lambda n: n >= most or time.monotonic() > until
            )


def _find_costs(arena: Arena, until: float, where: str) -> None:
    """A cost that the env never reports would read as 0, and its limit as kept."""
    if missing := missing_costs(arena, until):
        raise UsageError(
            f"limits names {min(missing.keys)!r}, but {where} never held it in {arena.steps:,} steps of random play. "
            f"It held {', '.join(missing.found) or 'nothing'}. Report a rare cost as 0 on other steps."
        )
