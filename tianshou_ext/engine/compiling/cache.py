"""Where compiled steps are kept, and what their key must cover. Loading a library runs it, so it must be our own."""

import functools
import importlib
import os
import platform
import shutil
import stat
import sys
import tempfile
from pathlib import Path

import platformdirs
import torch

from tianshou_ext.errors import warn_once

_BUILD_VARIABLES = (
    *("TORCHINDUCTOR_", "AOT_INDUCTOR_", "ATEN_CPU_", "OMP_PREFIX", "CXX", "CFLAGS", "CPPFLAGS", "LDFLAGS"),
    *("CPATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH", "COMPILER_PATH", "GCC_EXEC_PREFIX"),
)
INDUCTOR_CACHE = "TORCHINDUCTOR_CACHE_DIR"


def is_private(path: Path) -> bool:
    """Whether it is this user's, and nobody else may write to it. On Windows, a user's own folders are."""
    if sys.platform == "win32":
        return True
    about = path.stat()
    return about.st_uid == os.getuid() and not about.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _guards_its_entries(folder: Path) -> bool:
    """Whoever may write to a folder can swap what is in it, unless it is sticky. A user's own group is trusted."""
    if sys.platform == "win32":
        return True
    about = folder.stat()
    others = stat.S_IWOTH if about.st_gid == os.getgid() else stat.S_IWOTH | stat.S_IWGRP
    return about.st_uid in (0, os.getuid()) and bool(about.st_mode & stat.S_ISVTX or not about.st_mode & others)


def cache_folder() -> Path:
    """The user's cache folder, or if others can write to it, one that lasts as long as this process."""
    folder = Path(os.environ.get("TIANSHOU_EXT_CACHE") or platformdirs.user_cache_dir("tianshou_ext")).resolve()
    folder.mkdir(parents=True, exist_ok=True, mode=0o700)
    if is_private(folder) and all(map(_guards_its_entries, folder.parents)):
        return folder
    warn_once(
        f"Other users can write to {folder} or to a folder above it, so compiled steps are not kept there. Close it "
        "with chmod 700, or set TIANSHOU_EXT_CACHE to a folder of your own."
    )
    return Path(_temporary().name)


@functools.cache
def _temporary() -> tempfile.TemporaryDirectory:
    return tempfile.TemporaryDirectory()


def compiler_path() -> str | None:
    names = [os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++", "cl"]
    return next(filter(None, map(shutil.which, names)), None)


def toolchain() -> str:
    """All that shapes a library besides its graph: torch, the processor, the compiler and its flags."""
    from torch._inductor import config

    compiler = Path(compiler_path() or sys.executable).resolve()
    built = compiler.stat()
    variables = {name: value for name, value in os.environ.items() if name.startswith(_BUILD_VARIABLES)}
    variables.pop(INDUCTOR_CACHE, None)
    flags = {name: value for name, value in config.get_config_copy().items() if name.startswith(("cpp.", "aot_"))}
    features = importlib.import_module("numpy._core._multiarray_umath").__cpu_features__
    machine = torch.__version__, torch.__file__, platform.platform(), platform.python_version(), features
    return repr((machine, str(compiler), built.st_size, built.st_mtime, sorted(variables.items()), flags))
