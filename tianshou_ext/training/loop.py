"""One process's stretch of a run: what happens between the trainer's collections."""

import contextlib
import dataclasses
import time
import warnings
from pathlib import Path
from typing import cast

from tianshou.algorithm.algorithm_base import TrainingStats
from tianshou.data import CollectStats, PrioritizedReplayBuffer
from tianshou.utils.torch_utils import policy_within_training_step
from tqdm import tqdm

from tianshou_ext.algorithms.base.run import whole_rounds
from tianshou_ext.engine.global_rng import restore_global_rng
from tianshou_ext.envs.results import SUCCESS, last_values
from tianshou_ext.errors import UsageError
from tianshou_ext.inference.evaluation import OUTCOMES, score_of
from tianshou_ext.replay.buffers import RowWriter
from tianshou_ext.store.archive import DamagedFile, is_storable, write_archive
from tianshou_ext.store.checkpoint import checkpoint_content, restore_checkpoint
from tianshou_ext.store.folder import BEST, CHECKPOINT, FINAL, PREVIOUS_CHECKPOINT, STOPPED
from tianshou_ext.store.metrics import MetricsLog
from tianshou_ext.store.policy_file import SavedPolicy, read_policy
from tianshou_ext.training.demonstrations import add_demonstrations
from tianshou_ext.training.progress import Progress, reason_to_stop, watchers
from tianshou_ext.training.scoring import play, saved_policy, summary
from tianshou_ext.training.setup import Setup
from tianshou_ext.training.trainers import make_trainer
from tianshou_ext.training.warm_start import warm_start
from tianshou_ext.tree import Info, State

_WARMUP_CHUNK = 250


class _Stop(Exception):
    """Leaves the trainer between two collections, where the run's state is whole."""


class Training:
    def __init__(self, setup: Setup, folder: Path = Path()) -> None:
        self.setup, self.folder, self.run = setup, folder, setup.plan.run
        self.algorithm, self.collector = setup.algorithm, setup.collector
        self.marks: State = {"log": 0, "eval": 0, "checkpoint": 0, "best": None, "seconds": 0.0}
        """The steps at which each periodic job last ran, the best score, and the time spent before."""
        self.marks |= {"episodes": 0, "stale": 0, "allowance_from": 0.0, "stopped": ""}
        """Episodes since the last row, evaluations since the best, when `max_seconds` began, and why it ended."""
        self.restored, self._signals = False, list[int]()
        self._callbacks, self._logger = watchers(self.run)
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
                extra = restore_checkpoint(path, self.algorithm, self.collector, self._prepare_envs)
            except DamagedFile as error:
                damaged[path] = error
                continue
            self.marks, self._log_state, self.restored = self.marks | extra["marks"], extra["log"], True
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
                self.marks["best"] = read_policy(self.folder / BEST)["score"]
        if self.run.priorities:
            cast(PrioritizedReplayBuffer, self.collector.buffer).set_beta(self.run.priorities["beta"])
        if self.marks["stopped"]:  # Whoever resumes such a run wants more of it.
            self.marks |= {"stale": 0, "allowance_from": self.marks["seconds"], "stopped": ""}

    def _prepare_envs(self, extra: State) -> None:
        for (env, key), value in extra.get("env_changes", {}).items():
            self.setup.envs.set_env_attr(key, value, env)

    def rescore_best(self) -> None:
        """The best policy's score must come from the env and the settings that its rivals will meet."""
        if self.run.eval_every and self.marks["best"] is not None:
            self.marks["best"] = None
            with contextlib.suppress(UsageError):
                best = SavedPolicy.read(self.folder / BEST, encoder=self.setup.plan.values()["encoder"])
                self.marks["best"] = score_of(play(self.setup, best.policy, self.marks), self.setup.plan)
                dataclasses.replace(best, score=self.marks["best"]).write(self.folder / BEST)

    def prepare(self) -> bool:
        """Take in what a new run starts from. Says whether there was anything."""
        if self.run.start_from is not None:
            warm_start(self.algorithm, self.run.start_from)
        if (episodes := self.run.episodes_to_learn_from) is not None:
            add_demonstrations(episodes, self.setup.env, self.algorithm.policy, cast(RowWriter, self.collector.buffer))
        return self.run.start_from is not None or episodes is not None

    def train(self, signals: list[int], save_first: bool = False) -> None:
        """Train until the last step, an early stop or a signal, and save."""
        self._signals, self._started = signals, time.monotonic() - self.marks["seconds"]
        self._postfix: dict[str, str] = {}
        # After an edit of updates_per_step, nothing is owed for the steps before it.
        self._updates_ahead = self.algorithm.progress["updates"] - max(0, self.run.updates_by(self.step) or 0)
        columns = ["seconds", "train/return", "train/length", "eval/return", "eval/return_std", "eval/score"]
        columns += [f"eval/{agent}/return" for agent in self.setup.env.interface.agents]
        columns += [f"train/{name}" for name in self.algorithm.stat_names()]
        columns += [f"eval/{seat}/{name}" for seat in self.setup.env.seats for name in OUTCOMES]
        columns += [f"{scope}/info/{key}" for key in self.run.info_keys for scope in ("train", "eval")]
        self._log = MetricsLog(self.folder, columns, self.marks["log"], self._log_state, self._logger)
        self._bar = tqdm(total=self.run.steps, initial=self.step, unit="step", disable=not self.run.progress)
        self.collector.on_end = self._episode_ended
        self._trainer = make_trainer(
            self.algorithm, self.collector, self.run, self._before_collection, self._collected, self._updated
        )
        with self._bar, contextlib.closing(self._log):
            if save_first:
                self._save()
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
            algorithm.gradient_steps = max(0, due + self._updates_ahead - algorithm.progress["updates"])
        for optimizer, rate in self._initial_rates.items():
            optimizer.set_lr(rate * (1 - self.step / run.steps) if run.anneal_lr else rate)
        if not run.anneal_lr:  # Once is enough to replace a checkpoint's.
            self._initial_rates = {}
        self._trainer.params.collection_step_num_env_steps = count
        self._share_generators(collecting=True)

    def _collected(self, stats: CollectStats) -> None:
        self._share_generators(collecting=False)
        if stats.n_collected_episodes:
            self._log.add("train/return", float(stats.returns.sum()), len(stats.returns))
            self._log.add("train/length", float(stats.lens.sum()), len(stats.lens))
            self._show("return", stats.returns.mean())
        self._bar.update(min(stats.n_collected_steps, self.run.steps - self._bar.n))

    def _episode_ended(self, info: Info) -> None:
        values = last_values(info, self.run.info_keys)
        if SUCCESS in values and "succeeds" not in self.marks:  # The row's earlier episodes were failures.
            self.marks["succeeds"] = True
            self._log.add(f"train/info/{SUCCESS}", 0.0, self.marks["episodes"])
        self.marks["episodes"] += 1
        for key, value in (self._no_success | values).items():
            self._log.add(f"train/info/{key}", value)

    @property
    def _no_success(self) -> dict[str, float]:
        return {SUCCESS: 0.0} if "succeeds" in self.marks else {}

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

    def _share_generators(self, collecting: bool) -> None:
        """Runs in parallel threads take turns wherever the user's code runs in this process."""
        if self.setup.plan.references["encoder"] is None and not (collecting and self.run.vector_env == "inline"):
            self.setup.generators.end_turn()

    def _periodic_jobs(self) -> None:
        self.setup.generators.end_turn()
        self.setup.generators.take_turn()
        self._stop_if_signalled()
        run, marks = self.run, self.marks
        evaluation = self._evaluate() if self._due("eval", run.eval_every) else {}
        seconds = time.monotonic() - self._started - marks["allowance_from"]
        reason = reason_to_stop(run, evaluation.get("eval/score"), marks["stale"], seconds)
        if reason and run.eval_every and marks["eval"] < self.step:
            evaluation = self._evaluate()
        if evaluation or (reason and marks["log"] < self.step) or self._due("log", run.log_every):
            reason = self._write_row(evaluation) or reason
        if self.step >= run.steps:
            raise _Stop
        if reason:
            marks["stopped"] = f"Stopped at step {self.step}, as {reason}."
            raise _Stop
        if self._due("checkpoint", run.checkpoint_every):
            self._save()

    def _write_row(self, evaluation: dict[str, float]) -> str:
        """Gives a reason to stop if a callback asks for that."""
        row = self._log.write_row(self.step, evaluation | {"seconds": time.monotonic() - self._started})
        self.marks.update(log=self.step, episodes=0)
        progress = Progress(self.step, row, self.algorithm, self.setup.envs)
        try:
            with policy_within_training_step(self.algorithm.policy, False):
                for callback in self._callbacks:
                    callback(progress)
        except Exception:
            self._save()
            raise
        return "a callback asked for it" if progress.stopping else ""

    def _evaluate(self) -> dict[str, float]:
        result, marks = play(self.setup, self.algorithm.policy, self.marks, self._stop_if_signalled), self.marks
        score, marks["eval"] = score_of(result, self.setup.plan), self.step
        improved = marks["best"] is None or score > marks["best"]
        marks["stale"] = marks["stale"] + 1 if self.algorithm.progress["updates"] and not improved else 0
        if marks["best"] is None or score >= marks["best"]:
            marks["best"] = score
            saved_policy(self.setup, score).write(self.folder / BEST)
        self._show("eval", score)
        return {f"eval/{name}": value for name, value in summary(result, self._no_success).items()} | {
            "eval/score": score
        }

    def _save(self) -> None:
        self.marks.update(checkpoint=self.step, seconds=time.monotonic() - self._started)
        extra: State = {"marks": self.marks, "log": self._log.state(), "rng": self.setup.generators.state()}
        extra["env_changes"] = {place: value for place, value in self.setup.envs.changes.items() if is_storable(value)}
        content = checkpoint_content(self.algorithm, self.collector, extra)
        write_archive(self.folder / CHECKPOINT, "checkpoint", content, self.folder / PREVIOUS_CHECKPOINT)
        saved_policy(self.setup, None).write(self.folder / FINAL)
        (self.folder / STOPPED).unlink(missing_ok=True)
        if self.marks["stopped"]:
            (self.folder / STOPPED).write_text(f"{self.marks['stopped']}\n", "utf-8")
