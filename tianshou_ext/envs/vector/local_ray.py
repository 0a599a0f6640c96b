"""Starting a Ray that contacts no other host.

Even with its dashboard and usage reports off, Ray starts an API server that asks the cloud providers' metadata
addresses where it runs, unless its home folder holds `ray_bootstrap_config.yaml`. So that one process gets a home
that does. The user's own process, and the workers that run their envs, keep the real one.
"""

import contextlib
import importlib
import os
import site
import threading
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

from tianshou_ext.engine.process import own_sigterm_handler
from tianshou_ext.errors import TrainingError, UsageError, require

_HOME = Path(__file__).with_name("ray_home")
"""Not a temporary folder, which could be removed before the server has looked."""
_API_SERVER = "dashboard"
_LOCK = threading.Lock()
_borrowers = 0
_ours = False
"""How many are inside `borrowed_ray`, and whether the last of them is to shut Ray down."""


def start_ray(address: str | None = None, **local_options: object) -> ModuleType:
    """Use the Ray that this process has, or the one at `address` or RAY_ADDRESS, or else a new local one.

    It stays up until the process ends.
    """
    global _ours
    with _LOCK:
        _ours = False
        return _started(address, local_options)


@contextlib.contextmanager
def borrowed_ray(address: str | None) -> Iterator[ModuleType]:
    """As `start_ray`, but a Ray that was started for this is shut down once no thread needs it."""
    global _borrowers, _ours
    with _LOCK:
        was_up = require("ray", "ray").is_initialized()
        ray = _started(address, {})
        _ours = _ours or not was_up
        _borrowers += 1
    try:
        yield ray
    finally:
        with _LOCK:
            _borrowers -= 1
            if _ours and not _borrowers:
                _ours = False
                ray.shutdown()


def running_ray() -> ModuleType:
    """Ask for this before each call to Ray, since most of its functions would start a Ray without the guard."""
    ray = require("ray", "ray")
    if not ray.is_initialized():
        raise TrainingError("Ray was shut down while this run was using it.")
    return ray


def _started(address: str | None, local_options: dict[str, object]) -> ModuleType:
    ray = require("ray", "ray")
    if ray.is_initialized():
        return ray
    options = {"include_dashboard": False, "logging_level": "ERROR"}
    if address in (None, "", "auto"):  # As in ray.init, except that with no address Ray would join any cluster here.
        address = os.environ.get("RAY_ADDRESS") or address or "local"
    if address != "local":
        with own_sigterm_handler():
            ray.init(address=address, **options)
        return ray
    # On a machine with TPUs, Ray would ask Google's metadata address for their type.
    with kept_at_home(), own_sigterm_handler():
        ray.init(address="local", _node_ip_address="127.0.0.1", resources={"TPU": 0}, **options, **local_options)
    return ray


@contextlib.contextmanager
def kept_at_home() -> Iterator[None]:
    """The processes that Ray starts in here listen on loopback, and report nothing."""
    try:
        services, constants = (
            importlib.import_module(f"ray._private.{name}") for name in ("services", "ray_constants")
        )
        launch = services.start_ray_process
        known = constants.PROCESS_TYPE_DASHBOARD == _API_SERVER and hasattr(constants, "ENABLE_RAY_CLUSTER")
    except (ImportError, AttributeError):
        known = False
    if not (known and (_HOME / "ray_bootstrap_config.yaml").is_file()):
        raise UsageError(
            "This version of Ray cannot be started here without it contacting other hosts. Start Ray yourself, "
            "with ray.init() or `ray start --head`, and for the latter set RAY_ADDRESS."
        )

    def launch_at_home(command: list[str], process_type: str, *args: Any, **kwargs: Any) -> object:
        kwargs["env_updates"] = (kwargs.get("env_updates") or {}) | _environment(process_type)
        return launch(command, process_type, *args, **kwargs)

    with (
        mock.patch.object(services, "start_ray_process", launch_at_home),
        mock.patch.object(constants, "ENABLE_RAY_CLUSTER", False),
    ):
        yield


def _environment(process_type: str) -> dict[str, str]:
    variables = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    if process_type == _API_SERVER:  # It still needs the packages and the token in the real home.
        variables |= {"HOME": str(_HOME), "USERPROFILE": str(_HOME), "PYTHONUSERBASE": site.getuserbase()}
        if (token := Path.home() / ".ray" / "auth_token").is_file():
            variables["RAY_AUTH_TOKEN_PATH"] = os.environ.get("RAY_AUTH_TOKEN_PATH", str(token))
    return variables
