"""What a run has settled by itself, and must do in the same way when its config.toml repeats it."""

from dataclasses import dataclass

from tianshou_ext.errors import UsageError
from tianshou_ext.settings.declared import Schedule, Settings, setting


@dataclass(frozen=True, kw_only=True)
class Record(Settings):
    """The table [record] of config.toml. Its fields are no settings of `train`."""

    compile_after: int | None = setting(
        0, "With compile, the env steps before a build replaces the tape. none: never.", ge=0
    )
    replanned: Schedule | None = setting(
        None, "Under steps=auto: until each STEP, the total that the run's schedules aimed at.", ge=1
    )
    copy_cut_at: int | None = setting(None, "The step at which the time ended the copying of a rule or of logs.", ge=1)

    def check(self) -> None:
        if any(total <= until for until, total in self.replanned or ()):
            raise UsageError("Each total in replanned must lie beyond its step. Remove it to plan for steps alone.")
