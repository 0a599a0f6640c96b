"""The file format of checkpoints and policies: a zip of `tree.json` and .npy arrays, with no pickles."""

import contextlib
import json
import os
import tempfile
import time
import warnings
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from tianshou_ext.errors import TrainingError, UsageError
from tianshou_ext.store.migrations import check_version, upgraded_checkpoint, upgraded_policy
from tianshou_ext.store.state_dicts import FORMAT_VERSION
from tianshou_ext.tree import State

_UPGRADES = {"checkpoint": upgraded_checkpoint, "policy": upgraded_policy}


class DamagedFile(UsageError):
    """Truncated, corrupted, or not this package's file."""


class FileInUse(TrainingError):
    """Windows refuses to replace a file that another program has open."""


def _replace(source: Path, target: Path) -> None:
    for pause in (0.05, 0.1, 0.2, 0.4, 0.8, None):
        try:
            return os.replace(source, target)
        except PermissionError as error:
            if pause is None:
                raise FileInUse(
                    f"Could not replace {target}: {error.strerror}. Is it open in another program?"
                ) from error
            time.sleep(pause)


def _sync_folder(folder: Path) -> None:
    """Or a power cut could undo the renaming. Windows and some network drives cannot do this."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def unless_in_use() -> Iterator[None]:
    """For a file that will be written again, and is no reason to end a run."""
    try:
        yield
    except FileInUse as error:
        warnings.warn(f"{error} The run goes on, and leaves it as it is for now.", stacklevel=3)


@contextlib.contextmanager
def atomic_write(path: Path, keep_previous_as: Path | None = None) -> Iterator[IO[bytes]]:
    """`path` changes only once the new content is whole and on disk."""
    partial = path.with_name(f"{path.name}.partial")
    try:
        with open(partial, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if keep_previous_as is not None and path.exists():
            _replace(path, keep_previous_as)
        _replace(partial, path)
        _sync_folder(path.parent)
    except OSError as error:
        raise TrainingError(f"Could not write {path}: {error.strerror}. What was saved before is intact.") from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def check_writable(target: Path) -> None:
    """Makes its folder too."""
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with open(target, "r+b") if target.exists() else tempfile.TemporaryFile(dir=target.parent):
            pass
    except OSError as error:
        raise UsageError(f"Cannot write {target}: {error.strerror}. Choose another place with out.") from error


def write_archive(path: Path, kind: str, content: State, keep_previous_as: Path | None = None) -> None:
    """`content` holds plain data, arrays, tensors, and iterators of arrays, which are streamed."""
    with atomic_write(path, keep_previous_as) as file, zipfile.ZipFile(file, "w") as archive:

        def store(array: np.ndarray) -> str:
            name = f"{len(archive.filelist)}.npy"
            with archive.open(name, "w", force_zip64=True) as entry:
                np.lib.format.write_array(entry, array, allow_pickle=False)
            return name

        header = {"format": f"tianshou_ext {kind}", "version": FORMAT_VERSION}
        archive.writestr("tree.json", json.dumps(header | {"content": _encode(content, store)}))


@contextlib.contextmanager
def read_archive(path: Path, kind: str) -> Iterator[State]:
    """The content in today's format, once every checksum has passed.

    Its iterators work while the context is open.
    """
    if not path.is_file():
        raise UsageError(f"There is no {kind} at {path}.")
    with contextlib.ExitStack() as stack:

        def fetch(name: str) -> np.ndarray:
            with archive.open(name) as entry:
                return np.lib.format.read_array(entry, allow_pickle=False)

        try:
            archive = stack.enter_context(zipfile.ZipFile(path))
            tree = json.loads(archive.read("tree.json"))
            if tree["format"] != f"tianshou_ext {kind}":
                raise ValueError(f"it is a {tree['format']}")
            if tree["version"] <= FORMAT_VERSION:
                if broken := archive.testzip():
                    raise ValueError(f"the checksum of {broken} is wrong")
                content = _decode(tree["content"], fetch, archive.getinfo)
        except PermissionError as error:
            raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
        except MemoryError:
            raise
        except Exception as error:  # A flipped bit can surface as almost any error.
            raise DamagedFile(f"{path} is damaged or is not a tianshou_ext {kind} ({error}).") from error
        version = check_version(tree["version"], path)
        yield _UPGRADES[kind](content, version) if kind in _UPGRADES else content


def _encode(value: object, store: Callable[[np.ndarray], str]) -> object:
    if isinstance(value, torch.Tensor):
        return {"$tensor": store(value.detach().cpu().numpy())}
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return {"$array": store(value)}
    if isinstance(value, Iterator):
        return {"$stream": [store(chunk) for chunk in value]}
    if isinstance(value, dict):
        if all(isinstance(key, str) and not key.startswith("$") for key in value):
            return {key: _encode(item, store) for key, item in value.items()}
        return {"$items": [_encode(list(pair), store) for pair in value.items()]}
    if isinstance(value, list | tuple):
        items = [_encode(item, store) for item in value]
        return {"$tuple": items} if isinstance(value, tuple) else items
    if isinstance(value, set):
        return {"$set": [_encode(item, store) for item in value]}
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    raise UsageError(f"{type(value).__name__} cannot be saved: only plain data, arrays and tensors can.")


def _decode(value: Any, fetch: Callable[[str], np.ndarray], find: Callable[[str], object]) -> Any:
    match value:
        case {"$tensor": name}:
            return torch.from_numpy(fetch(name))
        case {"$array": name}:
            return fetch(name)
        case {"$stream": names}:
            list(map(find, names))  # They are read later, but must be there now.
            return map(fetch, names)
        case {"$items": pairs}:
            return dict(_decode(pairs, fetch, find))
        case {"$set": items}:
            return set(_decode(items, fetch, find))
        case {"$tuple": items}:
            return tuple(_decode(items, fetch, find))
        case dict():
            return {key: _decode(item, fetch, find) for key, item in value.items()}
        case list():
            return [_decode(item, fetch, find) for item in value]
    return value
