import os
import tempfile

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.update(SDL_VIDEODRIVER="dummy", SDL_AUDIODRIVER="dummy")
_cache = tempfile.TemporaryDirectory()
os.environ.setdefault("TIANSHOU_EXT_CACHE", _cache.name)
# Subprocesses find the test envs by name.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.path.dirname(__file__), os.environ.get("PYTHONPATH")]))

import pytest  # noqa: E402
import torch  # noqa: E402

torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("cuda") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="no CUDA device"))


@pytest.fixture(autouse=True)
def _scratch_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _verdicts_by_steps_alone(request, monkeypatch):
    """A verdict may take ten seconds, which most tests do not need. It then does not depend on the machine either."""
    if not request.node.get_closest_marker("full_verdict"):
        monkeypatch.setattr("tianshou_ext.judging.verdict.SECONDS", 0.0)
