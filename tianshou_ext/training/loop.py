"""One process's stretch of a run: what happens between the trainer's collections."""

import contextlib
import time
import warnings
from pathlib import Path

from tianshou.algorithm.algorithm_base import TrainingStats
from tianshou.data import CollectStats
from tianshou.utils.torch_utils import policy_within_training_step
from tqdm import tqdm

from tianshou_ext.algorithms.base.run import whole_rounds
from tianshou_ext.engine.process import global_rng_state, restore_global_rng
from tianshou_ext.errors import UsageError
from tianshou_ext.inference.evaluation import DURING_TRAINING, play, score_of
from tianshou_ext.store.archive import DamagedFile, write_archive
from tianshou_ext.store.checkpoint import checkpoint_content, load_checkpoint
from tianshou_ext.store.folder import BEST, CHECKPOINT, FINAL, PREVIOUS_CHECKPOINT
from tianshou_ext.store.metrics import MetricsLog
from tianshou_ext.store.policy_file import SavedPolicy
from tianshou_ext.training.setup import Setup
from tianshou_ext.training.trainers import make_trainer
from tianshou_ext.tree import State

_WARMUP_CHUNK = 250


class _Stop(Exception):
    """Leaves the trainer between two collections, where the run's state is whole."""


class Training:
    def __init__(self, setup: Setup, folder: Path) -> None:
        self.setup, self.folder, self.run = setup, folder, setup.plan.run
        self.algorithm, self.collector = setup.algorithm, setup.collector
        self.marks: State = {"log": 0, "eval": 0, "checkpoint": 0, "best": None, "seconds": 0.0}
        """The steps at which each periodic job last ran, the best score, and the time spent before."""
        self._log_state: State | None = None
        # Read before a checkpoint replaces them.
        self._initial_rates = {optimizer: optimizer.get_lr() for optimizer in self.algorithm.optimizers()}

    @property
    def step(self) -> int:
        return self.collector.collect_step

    def restore(self) -> None:
        """Load the newest checkpoint that is whole. A run that has none yet starts over."""
        damaged: dict[Path, DamagedFile] = {}
        for path in (self.folder / CHECKPOINT, self.folder / PREVIOUS_CHECKPOINT):
            if not path.exists():
                continue
            try:
                extra = load_checkpoint(path, self.algorithm, self.collector)
            except DamagedFile as error:
                damaged[path] = error
                continue
            self.marks, self._log_state = extra["marks"], extra["log"]
            restore_global_rng(extra["rng"])
            break
        else:
            if damaged:
                raise UsageError(" ".join([*map(str, damaged.values()), "There is no other checkpoint."]))
            if (self.folder / FINAL).exists():
                raise UsageError(f"The checkpoint of {self.folder} is missing, so it cannot be resumed.")
        for path, problem in damaged.items():
            path.replace(path.with_suffix(".damaged"))
            warnings.warn(f"{problem} Resuming from the checkpoint before it, at step {self.step}.", stacklevel=2)
        if (self.folder / BEST).exists():  # It may be newer than the checkpoint.
            with contextlib.suppress(DamagedFile):
                self.marks["best"] = SavedPolicy.read(self.folder / BEST).score

    def train(self, signals: list[int]) -> None:
        """Train until the last step or a signal, and save."""
        self._signals, self._started = signals, time.monotonic() - self.marks["seconds"]
        self._postfix: dict[str, str] = {}
        agents = self.setup.env.interface.agents
        columns = ["seconds", "train/return", "train/length", "eval/return", "eval/return_std", "eval/score"]
        columns += [f"eval/{agent}/return" for agent in agents]
        columns += [f"train/{name}" for name in self.algorithm.stat_names()]
        self._bar = tqdm(total=self.run.steps, initial=self.step, unit="step", disable=not self.run.progress)
        self._log = MetricsLog(self.folder, columns, self.step, self._log_state)
        self._trainer = make_trainer(
            self.algorithm, self.collector, self.run, self._before_collection, self._collected, self._updated
        )
        with self._bar, contextlib.closing(self._log):
            with contextlib.suppress(_Stop):
                self._warm_up()
                self._trainer.run(reset_collectors=False)
            self._save()

    def _warm_up(self) -> None:
        with policy_within_training_step(self.algorithm.policy):
            while self.step < self.run.random_steps:
                self._periodic_jobs()
                count = min(_WARMUP_CHUNK, min(self.run.random_steps, self.run.steps) - self.step)
                self._collected(self.collector.collect(n_step=whole_rounds(count, self.run.num_envs), random=True))

    def _before_collection(self) -> None:
        self._periodic_jobs()
        run, algorithm, count = self.run, self.algorithm, self.run.next_collection(self.step)
        if (due := run.updates_by(self.step + count)) is not None:
            algorithm.gradient_steps = max(0, due - algorithm.progress["updates"])
        if run.anneal_lr:
            for optimizer, rate in self._initial_rates.items():
                optimizer.set_lr(rate * (1 - self.step / run.steps))
        self._trainer.params.collection_step_num_env_steps = count

    def _collected(self, stats: CollectStats) -> None:
        if stats.n_collected_episodes:
            self._log.add("train/return", float(stats.returns.sum()), len(stats.returns))
            self._log.add("train/length", float(stats.lens.sum()), len(stats.lens))
            self._show("return", stats.returns.mean())
        self._bar.update(min(stats.n_collected_steps, self.run.steps - self._bar.n))

    def _updated(self, stats: TrainingStats) -> None:
        if self.algorithm.gradient_steps:
            for name, value in stats.get_loss_stats_dict().items():
                self._log.add(f"train/{name}", value)

    def _show(self, name: str, value: float) -> None:
        self._postfix[name] = f"{name} {value:.4g}"
        self._bar.set_postfix_str(", ".join(self._postfix.values()), refresh=False)

    def _due(self, job: str, every: int) -> bool:
        last = self.marks[job]
        return every > 0 and last < self.step and (self.step // every > last // every or self.step >= self.run.steps)

    def _stop_if_signalled(self) -> None:
        if self._signals:
            raise _Stop

    def _periodic_jobs(self) -> None:
        self._stop_if_signalled()
        evaluation = self._evaluate() if self._due("eval", self.run.eval_every) else {}
        if evaluation or self._due("log", self.run.log_every):
            self._log.write_row(self.step, evaluation | {"seconds": time.monotonic() - self._started})
            self.marks["log"] = self.step
        if self.step >= self.run.steps:
            raise _Stop
        if self._due("checkpoint", self.run.checkpoint_every):
            self._save()

    def _evaluate(self) -> dict[str, float]:
        setup, run, rng = self.setup, self.run, global_rng_state()
        try:
            result = play(
                self.algorithm.policy,
                setup.eval_envs,
                setup.env.interface.agents,
                run.eval_episodes,
                (run.seed, DURING_TRAINING),
                run.eval_max_steps,
                self._stop_if_signalled,
            )
        finally:
            restore_global_rng(rng)
        score, self.marks["eval"] = score_of(result, setup.plan), self.step
        if self.marks["best"] is None or score >= self.marks["best"]:
            self.marks["best"] = score
            self._write_policy(BEST, score)
        self._show("eval", score)
        per_agent = {f"eval/{agent}/return": float(returns.mean()) for agent, returns in result.agent_returns.items()}
        return {"eval/return": result.mean, "eval/return_std": result.std, "eval/score": score} | per_agent

    def _write_policy(self, name: str, score: float | None) -> None:
        plan, recorded = self.setup.plan, getattr(self.collector.buffer, "policy", {})
        parts = (plan.algorithm, plan.config, self.setup.env.interface, self.algorithm.policy)
        SavedPolicy(*parts, self.setup.env.masks_in_info or "mask" in recorded, self.step, score).write(
            self.folder / name
        )

    def _save(self) -> None:
        self.marks.update(checkpoint=self.step, seconds=time.monotonic() - self._started)
        extra = {"marks": self.marks, "log": self._log.state(), "rng": global_rng_state()}
        content = checkpoint_content(self.algorithm, self.collector, extra)
        write_archive(self.folder / CHECKPOINT, "checkpoint", content, self.folder / PREVIOUS_CHECKPOINT)
        self._write_policy(FINAL, None)
