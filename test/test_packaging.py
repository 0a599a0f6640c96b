import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent

CHECK = """
import random, signal, sys
import numpy, torch, tianshou.data, tianshou.trainer

def state():
    patched = dict(vars(tianshou.data.Collector)), dict(vars(tianshou.data.ReplayBuffer))
    return torch.get_num_threads(), torch.get_rng_state().tolist(), signal.getsignal(signal.SIGINT), patched

before, modules = state(), set(sys.modules)
import tianshou_ext
assert state() == before, "importing changed the process"
assert "installed" in tianshou_ext.__file__
assert not {"ray", "onnx", "imageio", "mpe2", "popgym", "mujoco"} & set(sys.modules) - modules
"""


def test_it_installs_from_a_git_url_and_runs_outside_the_checkout(tmp_path):
    """pip builds a wheel from the repository and installs that."""
    source, target = tmp_path / "source", tmp_path / "installed"
    shutil.copytree(ROOT / "tianshou_ext", source / "tianshou_ext", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for args in (["init", "-q"], ["add", "."], ["commit", "-qm", "all"]):
        subprocess.run([*git, *args], check=True)
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-build-isolation", "--no-index"]
    subprocess.run([*pip, "--target", target, f"git+{source.as_uri()}"], check=True)
    assert (target / "tianshou_ext/py.typed").exists()

    environment = os.environ | {"PYTHONPATH": str(target)}
    subprocess.run([sys.executable, "-c", CHECK], check=True, env=environment)
    subprocess.run(
        [target / "bin/tianshou-ext", "train", "ppo", "CartPole-v1", "--steps", "64", "--out", "a"],
        check=True,
        env=environment,
    )
    assert "anneal_lr = true" in Path("a/config.toml").read_text(), "the preset was found"
