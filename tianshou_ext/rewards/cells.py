"""Hashing observations into cells, for count-based exploration (after Tang et al. 2017).

Codes (categories, flags, small grids) must match exactly. Measurements are tile-coded on shifted grids, fine to coarse.
"""

import numpy as np
from gymnasium import Space, spaces

from tianshou_ext.nets.encoders import LARGE_IMAGE, image_axes
from tianshou_ext.tree import SpaceTree, State, Tree, leaves, tree_map

SLOTS_LOG2 = 19
_WIDTHS = np.geomspace(0.25, 2, 8)
"""The width of each grid's cells, in standard deviations of the first observations."""
_AXES = 4
"""More measurements than this are projected on so many random directions, other ones for each grid."""
_MAX_CODES = 256
_BLOCKS = 8
_MIXER = np.uint64(0x9E3779B97F4A7C15)


def _parts(space: Space, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The codes and the measurements among these rows. A large image is measured as the means of its blocks."""
    codes = not isinstance(space, spaces.Box) or (
        space.dtype.kind != "f" and (1.0 * space.high - space.low < _MAX_CODES).all()
    )
    if (axes := image_axes(space)) and min(values.shape[axis + 1] for axis in axes) >= LARGE_IMAGE:
        codes = False
        for axis in axes:
            blocks = np.array_split(values, _BLOCKS, axis + 1)
            values = np.stack([block.mean(axis + 1, np.float32) for block in blocks], axis + 1)
    flat = values.reshape(len(values), -1)
    return (flat, flat[:, :0]) if codes else (flat[:, :0], flat)


def split(space: SpaceTree, obs: Tree) -> tuple[np.ndarray, np.ndarray]:
    codes, measurements = zip(*leaves(tree_map(_parts, space, obs)), strict=True)
    return np.hstack(codes, dtype=np.int64, casting="unsafe"), np.hstack(measurements, dtype=np.float64)


def fit_grids(codes: np.ndarray, measurements: np.ndarray, seed: int) -> State:
    """Draw the grids and the hash. A measurement that has not varied has no scale, so only its change's sign counts."""
    rng = np.random.default_rng(seed)
    fields = measurements.shape[1]
    origin = measurements[0]
    std = (measurements - origin).std(0)
    widths = _WIDTHS if fields else _WIDTHS[:1]
    axes = (
        np.eye(fields)[:, None] if fields <= _AXES else rng.standard_normal((fields, len(widths), _AXES)) / fields**0.5
    )
    axes = axes / widths[:, None]
    return {
        "origin": origin.copy(),
        "spread": std,
        "axes": axes,
        "shifts": rng.random(axes.shape[1:]),
        "per_code": rng.integers(2**62, size=codes.shape[1]),
        "per_axis": rng.integers(2**62, size=axes.shape[1:]),
        "per_grid": rng.integers(2**62, size=len(widths)),
    }


def cells_of(grids: State, codes: np.ndarray, measurements: np.ndarray) -> np.ndarray:
    """[row, grid]: the hash slot of each row's cell. Two cells share one only by chance."""
    moved = measurements - grids["origin"]
    std = grids["spread"]
    standard = np.where(std > 0, moved / np.where(std > 0, std, 1), 3 * np.sign(moved))
    places = np.floor(np.tensordot(standard.clip(-1e9, 1e9), grids["axes"], 1) + grids["shifts"]).astype(np.int64)
    keys = (places * grids["per_axis"]).sum(-1) + (codes @ grids["per_code"])[:, None] + grids["per_grid"]
    return (keys.view(np.uint64) * _MIXER >> np.uint64(64 - SLOTS_LOG2)).astype(np.int64)
