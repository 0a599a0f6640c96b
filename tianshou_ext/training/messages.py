"""What a run says as it starts and ends."""

import sys

import numpy as np

from tianshou_ext.plan.plan import Plan
from tianshou_ext.settings.declared import as_text
from tianshou_ext.store.config_file import read_config
from tianshou_ext.store.folder import CONFIG, Run

_FIRST_THINGS = (
    "The agent has not learnt: its last score ({last:.4g}) is no better than its first ({first:.4g}). First try:\n"
    "- more steps, such as 10 times as many;\n"
    "- checking that random actions sometimes earn a better reward, and adding a denser one if they never do;\n"
    "- checking that the observation holds all that a good decision needs. If not, use recurrent-ppo or rnn-sac;\n"
    "- a higher gamma, if rewards come more than {horizon} steps after the actions that earn them."
)


def opening(plan: Plan) -> str:
    chosen = ", ".join(f"{name}={as_text(plan.values()[name])}" for name in plan.chosen)
    return f"The auto recipe chose: {chosen}." if chosen else ""


def closing(run: Run) -> str:
    return "\n".join(filter(None, [run.stop_reason, _advice(run)]))


def _advice(run: Run) -> str:
    """Empty unless the run has plainly not learnt."""
    metrics = run.metrics()
    scores, returns = (column[~np.isnan(column)] for column in (metrics["eval/score"], metrics["train/return"]))
    if len(scores) < 2 or scores[-1] > scores[0]:
        return ""
    # A run that was good by its first evaluation shows it in its training episodes.
    final = metrics["eval/return"][-1]
    if len(returns) and returns[0] < final and returns[-1] > (returns[0] + final) / 2:
        return ""
    gamma = read_config(run.path / CONFIG)["gamma"]
    return _FIRST_THINGS.format(first=scores[0], last=scores[-1], horizon=round(1 / max(1 - gamma, 1e-6)))


def say(wanted: bool, text: str) -> None:
    if wanted and text:
        print(text, file=sys.stderr)
