"""Which settings a run can change on the way."""

from tianshou_ext.errors import UsageError
from tianshou_ext.plan.plan import Plan
from tianshou_ext.settings.declared import Shapes, Values, as_text


def check_edits(before: Values, plan: Plan, path: object) -> None:
    """Every other edit takes effect when the run resumes."""
    now = plan.stored()
    fixed = plan.entry.shaping(Shapes.NETWORKS, Shapes.START) | {plan.run.sized_by}
    for name in before.keys() & now.keys():
        tuning_changed = name == "alpha" and (before[name] == "auto") != (now[name] == "auto")
        if (name in fixed and before[name] != now[name]) or tuning_changed:
            raise UsageError(
                f"{name} was changed from {as_text(before[name])} to {as_text(now[name])} in {path}, but it cannot "
                "change once a run has begun. Put it back, or train a new run, perhaps with start_from."
            )


def scores_differently(before: Values, plan: Plan) -> bool:
    now = plan.recorded()
    return any(before[name] != now[name] for name in before.keys() & {"env", *plan.entry.shaping(Shapes.SCORES)})
