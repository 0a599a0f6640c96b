"""The folder of compiled steps. A step is built once, by whichever process asks first, and kept for later runs."""

import contextlib
import hashlib
import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

import filelock
import torch
from torch import Tensor

from tianshou_ext.engine.compiling.cache import INDUCTOR_CACHE, cache_folder, is_private, toolchain
from tianshou_ext.engine.compiling.products import changing_weights
from tianshou_ext.settings.declared import Values

MOST_BYTES = 200 * 2**20
_SUFFIX = ".pyd" if sys.platform == "win32" else ".so"
_OPTIONS: Values = {
    "size_asserts": False,
    "cpp.use_decompose_tanh": True,
    # These two shorten a build, and do not slow its result.
    "aot_inductor.precompile_headers": False,
    "cpp.vec_isa_ok": True,
}


def _layout(arguments: list[Tensor]) -> list[tuple]:
    return [(x.shape, x.stride(), x.dtype) for x in arguments]


def _key(graph: torch.fx.GraphModule, arguments: list[Tensor]) -> str:
    """The cache key. Every setting and every line of code that shapes the step shows in its graph."""
    described = repr((graph.code, _layout(arguments), _OPTIONS, torch.get_num_threads(), toolchain()))
    return hashlib.sha256(described.encode()).hexdigest()[:32]


def _checksum(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()[:16]


def _kept(key: str) -> Path | None:
    """The cached library, if it is intact. Its name holds its checksum, since loading a damaged one would crash."""
    for file in cache_folder().glob(f"{key}-*{_SUFFIX}"):
        with contextlib.suppress(FileNotFoundError):  # Another run is making room.
            if is_private(file) and file.stem.endswith(_checksum(file)):
                with contextlib.suppress(OSError):
                    os.utime(file)
                return file
    return None


def library(graph: torch.fx.GraphModule, arguments: list[Tensor]) -> Path:
    """The graph as a shared library. Waits if another process is building it."""
    key = _key(graph, arguments)
    if file := _kept(key):
        return file
    folder = cache_folder()
    with filelock.FileLock(folder / f"{key[:2]}.lock"):  # Keys share their locks, so that there are only so many.
        if file := _kept(key):
            return file
        from torch import _inductor

        _make_room()
        with tempfile.TemporaryDirectory(dir=folder) as scratch, torch.no_grad():
            built = Path(scratch, f"step{_SUFFIX}")
            options = _OPTIONS | {"aot_inductor.output_path": str(built)}
            # Inductor would take object files from a folder in /tmp, which another user may have made.
            with mock.patch.dict(os.environ, {INDUCTOR_CACHE: scratch}), changing_weights():
                _inductor.aot_compile(graph, tuple(arguments), options=options)
            built.chmod(0o700)
            return built.replace(folder / f"{key}-{_checksum(built)}{_SUFFIX}")


def _make_room() -> None:
    """Delete the least recently used libraries beyond `MOST_BYTES`. No other file is touched."""
    with contextlib.suppress(OSError):  # Another run is at it too, or has one open on Windows.
        files = {file: file.stat() for file in cache_folder().glob(f"{'[0-9a-f]' * 32}-{'[0-9a-f]' * 16}{_SUFFIX}")}
        total = 0
        for file in sorted(files, key=lambda file: -files[file].st_mtime):
            total += files[file].st_size
            if total > MOST_BYTES:
                file.unlink()
