"""The folder of compiled steps. A step is built once, by whichever process asks first, and kept for later runs."""

import contextlib
import dataclasses
import hashlib
import operator
import os
import pickle
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from typing import Any, cast
from unittest import mock

import filelock
import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from tianshou_ext.engine.cache import INDUCTOR_CACHE, cache_folder, is_private, toolchain
from tianshou_ext.settings.declared import Values

MOST_BYTES = 200 * 2**20
_SUFFIX = ".pyd" if sys.platform == "win32" else ".so"
_OPTIONS: Values = {
    "size_asserts": False,
    "cpp.use_decompose_tanh": True,
    # These three halve the time of a build, and do not slow its result.
    "aot_inductor.compile_wrapper_opt_level": "O0",
    "aot_inductor.precompile_headers": False,
    "cpp.vec_isa_ok": True,
}


def library(graph: torch.fx.GraphModule, arguments: list[Tensor]) -> Path:
    """Waits if another process is building it."""
    return _built(_key(graph, arguments), graph, arguments)


def order(graph: torch.fx.GraphModule, arguments: list[Tensor]) -> None:
    """Build it in a new process. If that fails, `library` tries again and reports why."""
    if _kept(key := _key(graph, arguments)) is None:
        job = pickle.dumps((key, _nodes_of(graph), _layout(arguments), torch.get_num_threads()))
        command = [
            sys.executable,
            "-c",
            f"import sys; sys.path[:] = sys.argv[1:]; import {__name__} as own; own.serve()",
        ]
        options: Values = {"input": job, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        options["env"] = os.environ | {"TIANSHOU_EXT_CACHE": str(cache_folder())}
        threading.Thread(target=subprocess.run, args=([*command, *sys.path],), kwargs=options, daemon=True).start()


def serve() -> None:
    """The process that `order` starts."""
    key, nodes, layout, threads = pickle.load(sys.stdin.buffer)
    torch.set_num_threads(threads)
    arguments = [torch.empty_strided(shape, stride, dtype=dtype).zero_() for shape, stride, dtype in layout]
    _built(key, _graph_of(nodes), arguments)


@dataclasses.dataclass
class _Name:
    """Of a node, or with a dot, of a part of torch."""

    text: str


def _nodes_of(module: torch.fx.GraphModule) -> list[tuple]:
    """As plain data. Unpickling a module would trace it again, and turn some of its nodes into constants."""

    def plain(part: Any) -> Any:
        if isinstance(part, torch._ops.OpOverload):
            return _Name(f"torch.ops.{part}")
        # Pickle would find a memory format in any module that imports torch, and import that.
        return _Name(str(part)) if isinstance(part, torch.fx.Node | torch.memory_format) else part

    return [(n.name, n.op, map_aggregate(cast(Any, (n.target, n.args, n.kwargs)), plain)) for n in module.graph.nodes]


def _graph_of(nodes: list[tuple]) -> torch.fx.GraphModule:
    def found(part: Any) -> Any:
        if not isinstance(part, _Name):
            return part
        return made[part.text] if part.text in made else operator.attrgetter(part.text.removeprefix("torch."))(torch)

    graph, made = torch.fx.Graph(), dict[str, torch.fx.Node]()
    for name, op, call in nodes:
        target, args, kwargs = map_aggregate(call, found)
        made[name] = graph.create_node(op, target, args, kwargs, name)
    return torch.fx.GraphModule({}, graph)


def _layout(arguments: list[Tensor]) -> list[tuple]:
    return [(x.shape, x.stride(), x.dtype) for x in arguments]


def _key(graph: torch.fx.GraphModule, arguments: list[Tensor]) -> str:
    """Every setting and every line of code that shapes the step shows in its graph."""
    described = repr((graph.code, _layout(arguments), _OPTIONS, torch.get_num_threads(), toolchain()))
    return hashlib.sha256(described.encode()).hexdigest()[:32]


def _checksum(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()[:16]


def _kept(key: str) -> Path | None:
    """The file is named after its own checksum too, since loading a damaged one would crash the process."""
    for file in cache_folder().glob(f"{key}-*{_SUFFIX}"):
        with contextlib.suppress(FileNotFoundError):  # Another run is making room.
            if is_private(file) and file.stem.endswith(_checksum(file)):
                with contextlib.suppress(OSError):
                    os.utime(file)
                return file
    return None


def _built(key: str, graph: torch.fx.GraphModule, arguments: list[Tensor]) -> Path:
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
            with mock.patch.dict(os.environ, {INDUCTOR_CACHE: scratch}):
                _inductor.aot_compile(graph, tuple(arguments), options=options)
            built.chmod(0o700)
            return built.replace(folder / f"{key}-{_checksum(built)}{_SUFFIX}")


def _make_room() -> None:
    """The libraries that were used longest ago go first. No other file is touched."""
    with contextlib.suppress(OSError):  # Another run is at it too, or has one open on Windows.
        files = {file: file.stat() for file in cache_folder().glob(f"{'[0-9a-f]' * 32}-{'[0-9a-f]' * 16}{_SUFFIX}")}
        total = 0
        for file in sorted(files, key=lambda file: -files[file].st_mtime):
            if (total := total + files[file].st_size) > MOST_BYTES:
                file.unlink()
