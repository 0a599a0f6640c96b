import re
import shutil
import sys
import zipfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from awkward_envs import Echo, Nim, variant
from gymnasium import spaces
from helpers import quick_train
from toy_envs import Crowd, Strict

import tianshou_ext as tx
from tianshou_ext.cli import main

HOSTILE = "<script>alert(1)</script> $\\frac$ 温度"


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    env = variant(
        observation_space=spaces.Dict({HOSTILE: spaces.Box(0, 1, (1,)), "noise": spaces.Box(0, 1, (200,))}),
        show=lambda self: {HOSTILE: np.float32([self.bit]), "noise": self.np_random.random(200, np.float32)},
        tell=lambda self: {"left": self.left},
    )
    folder = tmp_path_factory.mktemp("report") / "<b>run"
    run = quick_train("ppo", env, out=folder, log_info=["left:max"], baseline=lambda obs: int(obs[HOSTILE][0]))
    return tx.report(run, env=env, baseline=lambda obs: int(obs[HOSTILE][0]), episodes=20)


def test_the_page_holds_everything_in_order_and_fetches_nothing(page):
    text = page.read_text("utf-8")
    parts = [
        "Worse than your baseline",
        "The comparison",
        "Findings",
        "Learning curve",
        "One episode",
        "more are not shown",
    ]
    places = [text.index(part) for part in (*parts, 'alt="left"', "What moves the actions", "Settings")]
    assert places == sorted(places)
    assert not re.search(r"<script|<b>|href=|url\(|src=\"(?!data:)", text)


def test_it_fits_a_desktop_and_a_phone(page):
    if not (browser := shutil.which("chromium")):
        pytest.skip("no chromium on the PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        offline = [
            "--disable-background-networking",
            "--disable-component-update",
            "--host-resolver-rules=MAP * ~NOTFOUND",
        ]
        tab, asked = playwright.chromium.launch(executable_path=browser, args=offline).new_page(), []
        tab.on("request", lambda request: asked.append(request.url[:5]))
        for width in (1280, 375):
            tab.set_viewport_size({"width": width, "height": 800})
            tab.goto(page.as_uri())
            assert tab.evaluate("document.documentElement.scrollWidth") <= width
            assert tab.evaluate("[...document.images].every(image => image.naturalWidth && image.width > 250)")
            assert tab.inner_text("h1").startswith("<b>run")
        assert set(asked) <= {"file:", "data:"}


@pytest.mark.parametrize(
    ("algorithm", "env", "part"),
    [
        ("dqn", lambda: Strict(spaces.Box(0, 255, (12, 12, 3), np.uint8)), "The images that it saw"),
        ("mappo", lambda: Crowd(turnover=True, masks=True), 'alt="action.'),
        ("recurrent-ppo", Nim, "has a memory"),
    ],
)
def test_images_teams_and_games_get_a_page(algorithm, env, part):
    assert part in tx.report(quick_train(algorithm, env), env=env, episodes=3).read_text("utf-8")


def test_the_command_refuses_another_kind_of_file():
    run = quick_train("ppo", "CartPole-v1", verdict_episodes=0)
    assert main(["report", str(run.path), "--out", str(run.path / "final.npz")]) == 2


def test_only_a_report_is_overwritten(tmp_path):
    run, page = quick_train("ppo", "CartPole-v1", verdict_episodes=0), tmp_path / "index.html"
    page.write_text("mine")
    with pytest.raises(tx.UsageError, match="is no report"):
        tx.report(run, page, episodes=2)
    assert page.read_text() == "mine"
    assert tx.report(run, episodes=2) == tx.report(run, episodes=2)


def test_files_that_are_handed_on_hold_no_arguments_and_no_paths(tmp_path):
    def make(key):
        return Echo()

    earlier = quick_train("ppo", Echo, out=tmp_path / "earlier", verdict_episodes=0)
    secret = {"env_kwargs": {"key": "hunter2"}, "eval_env_kwargs": {"key": "hunter2!"}}
    paths = {"out": tmp_path / "run", "baseline": earlier, "start_from": earlier}
    run = quick_train("ppo", make, wrappers=[(Keyed, {"key": "hunter2"})], verdict_episodes=3, **secret, **paths)
    assert "hunter2" in (run.path / "config.toml").read_text()
    for file in (tx.report(run, env=make, episodes=2), *tx.export(run), run.path / "final.npz", run.path / "best.npz"):
        content = zipfile.ZipFile(file).read("tree.json") if file.suffix == ".npz" else file.read_bytes()
        for word in ("hunter2", str(tmp_path), sys.prefix, str(Path(tx.__file__).parent)):
            assert word.encode() not in content, file.name


class Keyed(gym.Wrapper):
    def __init__(self, env, key):
        super().__init__(env)
