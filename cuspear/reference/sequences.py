"""Walking the sequences of a batch, packed or not."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from cuspear.dtypes import Array


def sequences(cu_seqlens: Array) -> Iterator[tuple[Any, slice]]:
    """Groups of sequences that advance together: an index of their tokens [B,T], and their state rows."""
    if cu_seqlens is None:
        yield np.s_[:, :], slice(None)
    else:
        for row, (start, end) in enumerate(pairwise(cu_seqlens.tolist())):
            yield np.s_[:, start:end], slice(row, row + 1)
