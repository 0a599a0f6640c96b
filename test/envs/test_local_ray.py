"""A local Ray contacts nothing. No test here starts one."""

import os
import sys

import pytest

import tianshou_ext as tx
from tianshou_ext.envs.vector.local_ray import borrowed_ray, kept_at_home, running_ray, start_ray

services = pytest.importorskip("ray._private.services")

WHAT_THE_API_SERVER_DOES = """
import asyncio, os, socket, types
import requests
from ray.dashboard.modules.usage_stats.usage_stats_head import UsageStatsHead, ray_usage_lib

def refuse(*args, **kwargs):
    os._exit(3)  # Ray would swallow an exception.

requests.Session.request = socket.socket.connect = socket.getaddrinfo = refuse
head = types.SimpleNamespace(usage_stats_enabled=ray_usage_lib.usage_stats_enabled())
head._report_disabled_usage_async = lambda: asyncio.sleep(0)
assert not head.usage_stats_enabled
asyncio.run(UsageStatsHead.run(head))
assert head.cluster_config_to_report.cloud_provider == "local"
"""


def exit_code(script, process_type):
    with kept_at_home():
        return services.start_ray_process([sys.executable, "-c", script], process_type, fate_share=False).process.wait()


def test_the_api_server_makes_no_request(monkeypatch):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "1")
    assert exit_code(WHAT_THE_API_SERVER_DOES, "dashboard") == 0


def test_the_user_and_the_workers_keep_their_home():
    before, launch = dict(os.environ), services.start_ray_process
    assert exit_code(f"import os; assert os.path.expanduser('~') == {os.path.expanduser('~')!r}", "raylet") == 0
    assert (dict(os.environ), services.start_ray_process) == (before, launch)


@pytest.fixture
def started(monkeypatch):
    """The address of each call to `ray.init`, and whether it was kept at home."""
    calls, launch = [], services.start_ray_process
    monkeypatch.setattr("ray.init", lambda address, **_: calls.append((address, services.start_ray_process != launch)))
    monkeypatch.setattr("ray.is_initialized", lambda: False)
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    return calls


def test_every_local_ray_is_kept_at_home(started, monkeypatch):
    start_ray()
    start_ray("head:6379")
    monkeypatch.setenv("RAY_ADDRESS", "local")
    start_ray()
    start_ray("auto")
    assert started == [("local", True), ("head:6379", False), ("local", True), ("local", True)]


@pytest.mark.parametrize("also_for_envs", [False, True])
def test_ray_stays_up_until_its_last_user_is_done(started, monkeypatch, also_for_envs):
    monkeypatch.setattr("ray.is_initialized", lambda: bool(started))
    monkeypatch.setattr("ray.shutdown", started.clear)
    first, second = borrowed_ray(None), borrowed_ray(None)
    first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
    assert started == [("local", True)]
    if also_for_envs:
        start_ray()
    second.__exit__(None, None, None)
    assert bool(started) == also_for_envs


def test_a_ray_that_was_shut_down_is_not_called(started):
    with pytest.raises(tx.TrainingError, match="shut down"):
        running_ray()


def test_a_ray_that_cannot_be_kept_at_home_is_not_started(started, monkeypatch):
    monkeypatch.delattr(services, "start_ray_process")
    with pytest.raises(tx.UsageError, match="Start Ray yourself"):
        start_ray()
    assert not started
