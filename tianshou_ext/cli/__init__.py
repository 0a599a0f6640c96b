"""The `tianshou-ext` command: parsing and messages only."""

import sys
import traceback
import warnings
from collections.abc import Sequence
from pathlib import Path

from tianshou_ext.cli.commands import COMMANDS
from tianshou_ext.errors import RUN_STOPPED, TrainingError, UsageError, unknown
from tianshou_ext.store.version import __version__

_PROG = "tianshou-ext"
_PACKAGE = str(Path(__file__).parent.parent)


def _overview() -> str:
    lines = [f"  {name:9}{(doc or '').split('.')[0]}." for name, (_, doc) in COMMANDS.items()]
    return "\n".join([f"usage: {_PROG} COMMAND ...", "", *lines, "", f"`{_PROG} COMMAND --help` says more."])


def _show_warning(message: object, *_: object, **__: object) -> None:
    print(f"warning: {message}", file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    """Exit codes: 1 if training failed, 2 for bad input, 128 plus the signal's number if interrupted."""
    name, *args = list(sys.argv[1:] if argv is None else argv) or ["--help"]
    if name in ("-h", "--help", "--version"):
        print(f"{_PROG} {__version__}" if name == "--version" else _overview())
        return 0
    try:
        if name not in COMMANDS:
            raise unknown("command", name, COMMANDS, f"Choose from {', '.join(COMMANDS)}.")
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            COMMANDS[name][0](args, f"{_PROG} {name}")
    except (UsageError, TrainingError) as error:
        print(f"error: {error}", *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        if not any(note.startswith(RUN_STOPPED) for note in getattr(error, "__notes__", ())):
            raise
        frames = traceback.extract_tb(error.__traceback__)
        last_own = max(i for i, frame in enumerate(frames) if frame.filename.startswith(_PACKAGE))
        report = [*traceback.format_list(frames[last_own + 1 :] or frames), *traceback.format_exception_only(error)]
        print("error: An exception stopped the run:", "".join(report), sep="\n", end="", file=sys.stderr)
        return 1
    return 0
