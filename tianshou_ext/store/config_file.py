"""Config files: a user's own, and the one in which a run records all its settings."""

import tomllib
from pathlib import Path

import tomli_w

from tianshou_ext.errors import UsageError
from tianshou_ext.plan.plan import ENV_KWARGS, Plan
from tianshou_ext.settings.declared import Values
from tianshou_ext.settings.literals import stored_pairs
from tianshou_ext.store.migrations import check_version, upgraded_config
from tianshou_ext.store.state_dicts import FORMAT_VERSION

CONFIG = "config.toml"
VERSIONS = "versions.json"
_TABLES = (*ENV_KWARGS, "opponents", "baseline", "start_from", "limits", "record")


def config_text(plan: Plan) -> str:
    """Every setting but `out`, so that the file repeats the run in a new folder."""
    values = _with_none_as_text(plan.stored())
    del values["out"]
    values |= {name: stored_pairs(values[name]) for name in ENV_KWARGS}
    values["record"] = _with_none_as_text(plan.run.record.to_dict())
    return tomli_w.dumps({"format": FORMAT_VERSION} | plan.names() | values)


def _with_none_as_text(values: Values) -> Values:
    return {name: "none" if value is None else value for name, value in values.items()}


def read_config(path: Path, of_a_run: bool = False) -> Values:
    """A flat TOML file, whose keys may use dashes. One that a run wrote comes in today's format, with `format`."""
    try:
        table = tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path} is not valid TOML: {error}.") from error
    values = {}
    for key, value in table.items():
        name = key.replace("-", "_")
        if name in values:
            raise UsageError(f"{path} sets {name} twice, once with dashes.")
        if isinstance(value, dict) and name not in _TABLES:
            raise UsageError(
                f"{path} has a table [{key}]. Put settings at the top level; only env_kwargs, limits and players nest."
            )
        values[name] = value
    if of_a_run or (path.name == CONFIG and path.with_name(VERSIONS).exists()):
        values.setdefault("format", 1)  # It had no number.
    if "format" not in values:
        return values
    return upgraded_config(values, check_version(values["format"], path)) | {"format": FORMAT_VERSION}
