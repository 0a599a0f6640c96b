"""The statistics of a run's episodes and updates, for metrics.csv and the progress bar."""

import math
from pathlib import Path

from tianshou.algorithm.algorithm_base import TrainingStats
from tianshou.data import CollectStats
from tianshou.utils import BaseLogger
from tqdm import tqdm

from tianshou_ext.envs.logged import UNASKED, last_values
from tianshou_ext.inference.evaluation import OUTCOMES, Evaluation
from tianshou_ext.spaces.infos import Infos, holds_any
from tianshou_ext.store.metrics import MetricsLog
from tianshou_ext.training.build.setup import Setup
from tianshou_ext.training.periodic.run_state import RunState
from tianshou_ext.training.periodic.scoring import summary
from tianshou_ext.tree import Info, State


class Tally:
    def __init__(
        self, setup: Setup, folder: Path, state: RunState, saved: State | None, logger: BaseLogger | None
    ) -> None:
        self.run = setup.plan.run
        self.algorithm = setup.algorithm
        self.state = state
        self._info_keys = self.run.info_keys
        columns = ["seconds", "train/return", "train/length", "eval/return", "eval/return_std", "eval/score"]
        columns += [f"eval/{agent}/return" for agent in setup.env.interface.agents]
        columns += [f"train/{name}" for name in self.algorithm.stat_names()]
        columns += [f"eval/{seat}/{name}" for seat in setup.env.seats for name in OUTCOMES]
        columns += [f"{scope}/info/{key}" for key in self.run.info_keys for scope in ("train", "eval")]
        columns += [f"train/price/{key}" for key in self.run.limits]
        self.log = MetricsLog(folder, columns, state.logged_at, saved, logger)
        step = setup.collector.collect_step
        self._postfix = dict[str, str]()
        self._bar = tqdm(total=self.run.training_steps, initial=step, unit="step", disable=not self.run.progress)

    def collected(self, stats: CollectStats) -> None:
        if self.run.progress:
            self._bar.total = self.run.training_steps
            self._bar.update(max(0, min(stats.n_collected_steps, self._bar.total - self._bar.n)))
        if stats.n_collected_episodes:
            total = sum(stats.returns.tolist())
            self.log.add("train/return", total, len(stats.returns))
            self.log.add("train/length", float(sum(stats.lens.tolist())), len(stats.lens))
            self._show("return", total / len(stats.returns))

    def episodes_ended(self, infos: Infos) -> None:
        if self._info_keys or self.state.success_keys or holds_any(infos, UNASKED):
            for info in infos:
                self._episode_ended(info)
        else:
            self.state.episodes_since_row += len(infos)

    def _episode_ended(self, info: Info) -> None:
        values = last_values(info, self._info_keys)
        for key in UNASKED:
            if key in values and key not in self.state.success_keys:  # The row's earlier episodes were failures.
                self.state.success_keys.append(key)
                self.log.add(f"train/info/{key}", 0.0, self.state.episodes_since_row)
        self.state.episodes_since_row += 1
        for key, value in (self._no_success | values).items():
            if not math.isnan(value):
                self.log.add(f"train/info/{key}", value)

    @property
    def _no_success(self) -> dict[str, float]:
        return dict.fromkeys(self.state.success_keys, 0.0)

    def updated(self, stats: TrainingStats) -> None:
        if self.algorithm.gradient_steps:
            for name, value in stats.get_loss_stats_dict().items():
                self.log.add(f"train/{name}", value)

    def evaluated(self, result: Evaluation, score: float) -> dict[str, float]:
        """Its cells of the next row."""
        self._show("eval", score)
        return {f"eval/{name}": value for name, value in (summary(result, self._no_success) | {"score": score}).items()}

    def write_row(self, step: int, values: dict[str, float]) -> dict[str, float]:
        self.state.logged_at = step
        self.state.episodes_since_row = 0
        return self.log.write_row(step, values)

    def _show(self, name: str, value: float) -> None:
        self._postfix[name] = f"{name} {value:.4g}"
        self._bar.set_postfix_str(", ".join(self._postfix.values()), refresh=False)

    def close(self) -> None:
        self._bar.close()
        self.log.close()
