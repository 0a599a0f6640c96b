"""The compile cache, with a stand-in for the build, and what a later torch may do to its private names."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch._inductor.config
from helpers import case, collect, update, weights

from tianshou_ext.engine.compiling import libraries, tape
from tianshou_ext.engine.compiling.cache import cache_folder


@pytest.fixture
def builds(monkeypatch, tmp_path):
    """Inductor's own cache folder, at each build."""

    def build(*_, options):
        seen.append(Path(os.environ["TORCHINDUCTOR_CACHE_DIR"]))
        Path(options["aot_inductor.output_path"]).write_text("library")

    seen = []
    monkeypatch.setattr("torch._inductor.aot_compile", build)
    monkeypatch.setattr("tianshou_ext.errors._warned", set())
    monkeypatch.setenv("TIANSHOU_EXT_CACHE", str(tmp_path / "above" / "cache"))
    return seen


def library():
    return libraries.library(torch.fx.symbolic_trace(lambda x: x + 1), [torch.zeros(1)])


def test_a_library_is_built_again_under_another_compiler_or_other_flags(builds, monkeypatch):
    assert library() == library()
    monkeypatch.setenv("CXX", sys.executable)
    library()
    monkeypatch.setenv("ATEN_CPU_CAPABILITY", "default")
    library()
    with torch._inductor.config.patch({"cpp.enable_unsafe_math_opt_flag": True}):
        library()
    assert [folder.parent for folder in builds] == [cache_folder()] * 4


@pytest.mark.parametrize("opened", ["above", "above/cache"])
def test_a_folder_that_others_can_write_to_is_not_used(builds, opened):
    kept = library()
    os.chmod(opened, 0o777)
    with pytest.warns(UserWarning, match="Other users can write"):
        assert library().parent != kept.parent


def test_a_file_that_others_can_write_to_is_built_again(builds):
    library().chmod(0o666)
    assert (library().stat().st_mode & 0o777, len(builds)) == (0o700, 2)


@pytest.mark.parametrize("change", ["other arguments", "another meaning"])
def test_a_changed_kernel_costs_only_speed(change, monkeypatch):
    usual, make = case("ppo")
    update(usual, buffer := collect(case("ppo")[0], make))
    monkeypatch.setattr("tianshou_ext.errors._warned", set())
    monkeypatch.setattr(torch, "_fused_adam_", (lambda: None) if change == "other arguments" else lambda *_, **__: None)
    with pytest.warns(UserWarning, match="lacks a kernel"):
        update(later := case("ppo")[0], buffer)
    torch.testing.assert_close(weights(later), weights(usual), atol=1e-5, rtol=1e-4)


def test_a_tape_that_does_something_else_is_refused(monkeypatch):
    state = [torch.zeros(2)]
    monkeypatch.setattr(torch._C, "_create_function_from_graph", lambda *_: lambda *arguments: (torch.ones(2),))
    with pytest.raises(ValueError, match="not that of the eager step"):
        tape.taped(lambda inputs: [state[0].add_(inputs[0]).clone()], state, [torch.ones(2)])
    assert not state[0].any()


def test_a_torch_without_torchscript_trains():
    script = (
        "import torch, torch._dynamo; del torch._C.TensorType; import helpers as h; h.quick_train('ppo', 'CartPole-v1')"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, "recording a step failed" in done.stderr) == (0, True)
