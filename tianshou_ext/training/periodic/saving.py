"""A run's whole state on disk: its checkpoints, and its best and final policies."""

import contextlib
import copy
import dataclasses
import math
import os
import warnings
import zlib
from pathlib import Path
from typing import cast

import numpy as np
from tianshou.data import PrioritizedReplayBuffer, ReplayBuffer

from tianshou_ext.engine.global_rng import restore_global_rng
from tianshou_ext.envs.copies import extra_steps
from tianshou_ext.errors import UsageError
from tianshou_ext.inference.evaluation import excess_of, score_of
from tianshou_ext.inference.observed import Observed
from tianshou_ext.inference.ranges import Ranges, measured_paths, widen
from tianshou_ext.judging.verdict import lacks_baseline
from tianshou_ext.replay.buffer_state import buffer_state, check_buffer_state, load_buffer_state
from tianshou_ext.replay.rows import Rows
from tianshou_ext.settings.declared import Values
from tianshou_ext.store.archive import DamagedFile, unless_in_use, write_archive
from tianshou_ext.store.checkpoint import checkpoint_content, restore_checkpoint
from tianshou_ext.store.folder import (
    BEST,
    CHECKPOINT,
    COPY,
    FINAL,
    PREVIOUS_CHECKPOINT,
    STOPPED,
    VERDICT,
    folder_of,
    note_extra_steps,
)
from tianshou_ext.store.policy_file import SavedPolicy, policy_file, read_policy
from tianshou_ext.store.verdict_file import Verdict
from tianshou_ext.training.build.setup import Setup
from tianshou_ext.training.build.storage import make_cloning_buffer
from tianshou_ext.training.periodic.run_state import RunState
from tianshou_ext.training.periodic.scoring import has_duels, play, saved_policy
from tianshou_ext.training.periodic.stopping import standing
from tianshou_ext.tree import State, Tree, is_data, leaves

_NO_STANDING = standing(-math.inf, math.inf)


class Saver:
    def __init__(self, setup: Setup, folder: Path) -> None:
        self.setup = setup
        self.folder = folder
        self.run = setup.plan.run
        self.state = RunState(opponent_checksums=self._opponent_files())
        self.opponents_changed = False
        self._best_on_disk = _NO_STANDING
        """It may be newer than the checkpoint. The patience must then not be counted from it."""
        self.restored = False
        self._paths = measured_paths(setup.env.interface)
        self._newest = np.zeros(0, int)
        self.log_state: State | None = None
        self.settings_before: Values = {}
        """Those of the checkpoint that was restored."""
        self.cloning_buffer: ReplayBuffer | None = None
        """The rows of an on-policy run that is still copying a rule."""
        earlier = None if self.run.earlier_run is None else folder_of(self.run.earlier_run)
        self._observed = Observed(setup.env.interface, folder, earlier)
        self._first_step = 0

    def restore(self) -> None:
        """Load the newest checkpoint that is whole. A run that has none yet starts over."""
        damaged: dict[Path, DamagedFile] = {}
        for path in (self.folder / CHECKPOINT, self.folder / PREVIOUS_CHECKPOINT):
            if not path.exists():
                continue
            try:
                extra = restore_checkpoint(path, self.setup.algorithm, self.setup.collector, self._before_replay)
            except DamagedFile as error:
                damaged[path] = error
                continue
            self.state.load(extra["run_state"])
            self.log_state = extra["log"]
            self.restored = True
            self.settings_before = extra["settings"]
            self._first_step = self.setup.collector.collect_step
            restore_global_rng(extra["rng"])
            break
        else:
            if damaged:
                raise UsageError(" ".join([*map(str, damaged.values()), "There is no other checkpoint."]))
            if (self.folder / FINAL).exists():
                raise UsageError(f"The checkpoint of {self.folder} is missing, so it cannot be resumed.")
        for path, problem in damaged.items():
            path.replace(path.with_suffix(".damaged"))
            warnings.warn(
                f"{problem} Resuming from the checkpoint before it, at step {self.setup.collector.collect_step}.",
                stacklevel=2,
            )
        if (self.folder / BEST).exists():
            with contextlib.suppress(DamagedFile):
                best = read_policy(self.folder / BEST)
                self._best_on_disk = standing(best["score"], best["excess"])
        self.opponents_changed = self.state.opponent_checksums not in (None, now := self._opponent_files())
        self.state.opponent_checksums = now
        if self.run.priorities:
            cast(PrioritizedReplayBuffer, self.setup.collector.buffer).set_beta(self.run.priorities["beta"])
        if self.state.stop_reason:  # Whoever resumes such a run wants more of it.
            self.state.stale_evaluations = 0
            self.state.clock_start = self.state.seconds
            self.state.stop_reason = ""

    def _opponent_files(self) -> list[int]:
        """A checksum of each policy file that the run plays against."""
        paths = [
            Path(who) for who in leaves(cast(Tree, self.run.opponents)) if isinstance(who, str) and os.path.isabs(who)
        ]
        return [zlib.crc32(policy_file(path).read_bytes()) for path in paths if path.exists()]

    def _before_replay(self, extra: State) -> None:
        for (env, key), value in extra["env_changes"].items():
            self.setup.envs.set_env_attr(key, value, env)
        if "cloning_buffer" in extra:
            self.cloning_buffer = make_cloning_buffer(self.setup.plan, self.setup.env)
            check_buffer_state(self.cloning_buffer, extra["cloning_buffer"])
            load_buffer_state(self.cloning_buffer, extra["cloning_buffer"])

    def rescore_best(self) -> None:
        """The best policy's score must come from the env and the settings that its rivals will meet."""
        self.state.best_score = None
        self._best_on_disk = _NO_STANDING
        if self.run.eval_every and not self.run.is_live and (self.folder / BEST).exists():
            try:
                best = SavedPolicy.read(self.folder / BEST, encoder=self.setup.plan.values()["encoder"])
            except DamagedFile as error:
                warnings.warn(f"{error} The next evaluation replaces it.", stacklevel=2)
                return
            result = play(self.setup, best.policy, self.state)
            score = score_of(result, self.setup.plan)
            excess = excess_of(self.run.limits, result)
            self.state.best_score = score
            self.state.best_excess = excess
            self._best_on_disk = standing(score, excess)
            dataclasses.replace(best, score=score, excess=excess).write(self.folder / BEST)

    def note_observations(self, all_new: bool = False) -> Ranges:
        """Take in the buffer's new rows. Call it before they are overwritten."""
        buffer = self.setup.collector.buffer
        ranges = self.state.ranges
        if ranges is not None and len(buffer):
            rows = Rows(buffer)
            fresh = rows.new_rows(self._newest[: 0 if all_new else None])[0]
            self._newest = rows.clock
            if len(fresh):
                self._take_in(rows, fresh)
        return ranges or {}

    def _take_in(self, rows: Rows, index: np.ndarray) -> None:
        assert self.state.ranges is not None
        widen(self.state.ranges, rows, index, self._paths, bool(self.setup.env.interface.agents))
        self._observed.add(rows, index)

    def save_copy(self) -> None:
        if self.cloning_buffer is not None:
            self._take_in(rows := Rows(self.cloning_buffer), rows.everything())
        saved_policy(self.setup, None, self.note_observations()).write(self.folder / COPY)

    def save_best(self, score: float, excess: float) -> None:
        if duels := has_duels(self.setup):
            self.state.champion = copy.deepcopy(self.setup.algorithm.policy.state_dict())
        if duels or standing(score, excess) >= self._best_on_disk:
            self._outdate_verdict()
            with unless_in_use():
                policy = saved_policy(self.setup, score, self.note_observations())
                dataclasses.replace(policy, excess=excess).write(self.folder / BEST)
                self._best_on_disk = standing(score, excess)

    def _outdate_verdict(self) -> None:
        """Call before a policy file changes. A verdict that this run cannot replace is kept, marked with its step."""
        file = self.folder / VERDICT
        if self.setup.collector.collect_step == self._first_step or not file.exists():
            return
        if lacks_baseline(self.setup.plan):
            with contextlib.suppress(UsageError):
                return Verdict.read(file).outdated(self._first_step).write(file)
        file.unlink()

    def save(self, log_state: State, seconds: float, last: bool) -> None:
        setup = self.setup
        collector = self.setup.collector
        ranges = self.note_observations()
        self.state.saved_at = collector.collect_step
        self.state.seconds = seconds
        extra: State = {"run_state": self.state.to_data(), "log": log_state, "rng": setup.generators.state()}
        extra["env_changes"] = {key: value for key, value in collector.env_changes.items() if is_data(value, False)}
        extra["settings"] = setup.plan.recorded()
        extra |= {} if self.cloning_buffer is None else {"cloning_buffer": buffer_state(self.cloning_buffer)}
        content = checkpoint_content(setup.algorithm, collector, extra)
        self._observed.save()
        note_extra_steps(self.folder, extra_steps())
        write_archive(self.folder / CHECKPOINT, "checkpoint", content, self.folder / PREVIOUS_CHECKPOINT)
        self._outdate_verdict()
        excess = self.state.excess if self.state.evaluated_at == collector.collect_step else 0.0
        with contextlib.nullcontext() if last else unless_in_use():
            dataclasses.replace(saved_policy(setup, None, ranges), excess=excess).write(self.folder / FINAL)
        (self.folder / STOPPED).unlink(missing_ok=True)
        if self.state.stop_reason:
            (self.folder / STOPPED).write_text(f"{self.state.stop_reason}\n", "utf-8")
