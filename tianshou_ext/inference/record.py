"""Videos of a trained agent."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import gymnasium as gym
import numpy as np

from tianshou_ext.envs.make import EnvSource
from tianshou_ext.errors import UsageError, install_hint, require
from tianshou_ext.inference.evaluation import replay_run
from tianshou_ext.prepare.environment import Envs
from tianshou_ext.settings.own import Code
from tianshou_ext.store.archive import check_writable
from tianshou_ext.store.folder import Run, folder_of

_MAX_GIF_FPS = 50
"""Viewers slow down a GIF that asks for more."""


class _Enough(Exception):
    pass


def record(
    path: str | os.PathLike,
    out: str | os.PathLike | None = None,
    *,
    episodes: int = 1,
    seed: int = 0,
    best: bool = False,
    max_frames: int = 1000,
    env: EnvSource | None = None,
    encoder: Code | None = None,
    wrappers: Sequence[object] | None = None,
    opponents: object = None,
) -> Path:
    """Write a .gif or .mp4 of the agent, by default agent.gif in the run folder. Needs no display."""
    target = Run(folder_of(path)).path / "agent.gif" if out is None else Path(out)
    if target.suffix.lower() not in (".gif", ".mp4") or max_frames < 1:
        raise UsageError(f"record writes at least one frame to a .gif or .mp4 file, not {max_frames} to {target}.")
    imageio = require("imageio.v2", "record")
    gif = target.suffix.lower() == ".gif"
    if not gif:
        require("imageio_ffmpeg", "record")
    check_writable(target)
    frames: list[np.ndarray] = []
    rates: list[float] = []

    def capture(playing: Envs) -> None:
        try:
            frame = playing.render()[0]
        except gym.error.DependencyNotInstalled as error:
            raise UsageError(f"The env cannot draw itself ({error}). {install_hint('record')}") from error
        except NotImplementedError:
            frame = None
        if not isinstance(frame, np.ndarray):
            raise UsageError(
                "To be recorded, an env's render() must return an image. "
                "A factory that takes render_mode is called with render_mode='rgb_array'."
            )
        frames.append(_pixels(frame))
        rates.append(playing.get_env_attr("metadata")[0].get("render_fps") or 30)
        if len(frames) == max_frames:
            raise _Enough

    with contextlib.suppress(_Enough), _headless():
        replay_run(
            path,
            episodes,
            seed,
            best,
            {"env": env, "encoder": encoder, "wrappers": wrappers, "opponents": opponents},
            watch=capture,
        )
    if gif:
        skip = int(np.ceil(rates[0] / _MAX_GIF_FPS))
        imageio.mimwrite(target, frames[::skip], duration=1000 * skip / rates[0], loop=0)
    else:
        imageio.mimwrite(target, frames, fps=rates[0], macro_block_size=2, ffmpeg_log_level="error")
    return target


def _pixels(frame: np.ndarray) -> np.ndarray:
    """Bytes, enlarged if the env draws one pixel per cell."""
    frame = (frame * 255 if frame.dtype.kind == "f" and frame.max() <= 1 else frame).astype(np.uint8)
    zoom = max(1, 200 // max(frame.shape[:2]))
    return frame.repeat(zoom, 0).repeat(zoom, 1)


@contextlib.contextmanager
def _headless() -> Iterator[None]:
    added = {"SDL_VIDEODRIVER", "SDL_AUDIODRIVER"} - os.environ.keys()
    os.environ.update(dict.fromkeys(added, "dummy"))
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]
