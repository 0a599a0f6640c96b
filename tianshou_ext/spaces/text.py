"""Text as a bag of hashed words."""

import functools
import itertools
import re
import zlib

import numpy as np
from gymnasium import Space, spaces

BAG_SIZE = 256
BAG_SPACE = spaces.MultiBinary(BAG_SIZE)


def is_text(space: object) -> bool:
    """MiniGrid's mission is not a `Text`, but says so by its dtype."""
    return isinstance(space, Space) and space.dtype is not None and space.dtype.kind == "U"


@functools.lru_cache(maxsize=4096)
def bag(text: str) -> np.ndarray:
    """A 1 for each word or sign, and for each pair of neighbours, so that their order counts too."""
    words = re.findall(r"\w+|[^\w\s]", text.casefold())
    flags = np.zeros(BAG_SIZE, np.int8)
    for term in [*words, *map(" ".join, itertools.pairwise(words))]:
        flags[zlib.crc32(term.encode("utf-8", "replace")) % BAG_SIZE] = 1
    return flags
