"""Cutting one side of attention's backward pass into jobs: the host's part of backward/side.cuh."""

from dataclasses import dataclass, replace
from typing import Any

from cuspear.dtypes import F32, I32
from cuspear.kernels.attention.backward_tiling import COUNTED_ROWS, SHORT_KEYS, STRIP_ROWS, Tile
from cuspear.kernels.attention.flash import Attention
from cuspear.kernels.attention.flash_parts import UNLIMITED
from cuspear.kernels.divisor import divisor
from cuspear.runtime.plan import ceil_div, round_up
from cuspear.runtime.tensor import Tensor

MOST_SPLITS = 32
MOST_SPLIT_WAVES = 4  # This bounds the memory for the splits' sums.
LEAST_BAND = 4
# Of the q, dout and sums that an ordered band should find in L2. A mirrored one has less need of a lead.
BAND_BYTES, MIRRORED_BAND_BYTES = 32 << 20, 16 << 20
LONG_JOB = 3  # Steps for each tile of its sequence.
# What these cost, in steps.
JOB_COST, SPLIT_JOB_COST, FINISH_COST = 2, 3, 3
LINK_COST, COPY_COST = 0.6, 0.1  # Passing a tile of dq on, at best; and waiting for one more copy of it.
STEP_BYTES = 44_000  # That an SM reads from memory in the time of a step.


def most_counted_tiles(packing: dict[str, Any]) -> int:
    """That the packed sequences which are not short can have: each adds at most one that is not full."""
    tokens: int = packing["tokens"]
    return tokens // COUNTED_ROWS + int(min(packing["count"] + 1, tokens // (SHORT_KEYS + 1)))


@dataclass(frozen=True)
class Side:
    """The jobs for the keys or for the queries, one head after another until they are `scheduled`."""

    call: Attention
    packing: dict[str, Any]  # Of the queries.
    tile: Tile
    is_key_side: bool
    first_tiles: Tensor | None = None  # If short sequences are left out.
    splits: int = 1
    band: int = 1
    is_mirrored: bool = False
    chains: int = 1  # Of ordered additions to dq.

    @property
    def rows(self) -> Tensor:
        return self.call.k if self.is_key_side else self.call.q

    @property
    def columns(self) -> Tensor:
        return self.call.q if self.is_key_side else self.call.k

    @property
    def group(self) -> int:
        return max(self.columns.shape[1] // self.rows.shape[1], 1) if self.is_key_side else 1

    @property
    def series(self) -> int:
        return self.rows.shape[0] * self.rows.shape[1] * self.splits

    @property
    def jobs(self) -> int:
        return round_up(self.series, self.band) * self.tiles

    @property
    def tiles(self) -> int:
        if self.first_tiles:
            return most_counted_tiles(self.packing) * (COUNTED_ROWS // self.tile.rows)
        return self._pieces(self.tile.rows)

    @property
    def strips(self) -> int:
        tokens = self.rows.shape[2]
        return (
            tokens // STRIP_ROWS + tokens // SHORT_KEYS + 1 if self.first_tiles else self._pieces(STRIP_ROWS)
        )

    def _pieces(self, size: int) -> int:
        """Those of one head's rows. Packed sequences get as many as they could need."""
        tokens = self.rows.shape[2]
        return tokens // size + self.packing["count"] + 1 if self.call.cu_seqlens else ceil_div(tokens, size)

    def fields(self) -> dict[str, Any]:
        """The struct Side."""
        window, columns = self.call.mask.fields, self.columns.shape[2] if self.columns.size else 0
        return {
            "packing": self.packing | {"tokens": self.rows.shape[2]},
            "first_tiles": self.first_tiles or Tensor.absent(1, I32),
            "window": {"before": window["after"], "after": window["before"]} if self.is_key_side else window,
            "columns": columns,
            "group": divisor(self.group),
            "band": divisor(self.band),
            "tiles": divisor(max(self.tiles, 1)),
            "splits": divisor(self.splits),
            "heads": divisor(max(self.rows.shape[1], 1)),
            "series": self.series,
            "direction": -1 if self.is_mirrored else 1,
            "column_origin": columns // self.tile.columns if self.is_mirrored else 0,
        }

    def scheduled(self, sm_count: int, *, is_ordered: bool = False) -> "Side":
        """Split and arranged to fill the card. With `is_ordered`, the jobs of a series take turns at dq."""
        slots = sm_count * self.tile.resident
        splits = min(self._possible_splits(slots), key=lambda splits: self._steps_taken(splits, slots))
        if is_ordered:
            orders = [self._in_order(slots, splits, mirrored) for mirrored in self._mirrorings(splits)]
            _, band, is_mirrored, chains = min(orders)
            return replace(self, splits=splits, band=band, is_mirrored=is_mirrored, chains=chains)
        band = self._band(slots, splits, is_ordered=False, is_mirrored=not self.is_key_side)
        return replace(self, splits=splits, band=band, is_mirrored=not self.is_key_side)

    def _mirrorings(self, splits: int) -> tuple[bool, ...]:
        """Those worth trying. Mirrored jobs start at the diagonal, so each has a lead over the next even if
        they start together; but under a causal mask the longest come last."""
        mask = self.call.mask
        is_long = mask.is_triangular and self._steps > LONG_JOB * splits * self._tiles // self._sequences
        is_mostly_full = mask.is_triangular and self.rows.shape[2] > 2 * self.columns.shape[2]
        if mask.fields["after"] >= UNLIMITED or is_long or is_mostly_full:
            return (False,)
        return (False, True) if mask.is_triangular else (True,)

    def _in_order(self, slots: int, splits: int, is_mirrored: bool) -> tuple[float, int, bool, int]:
        """The steps lost to order, the band, `is_mirrored`, and the number of chains that loses fewest.

        Each job in a chain sets off about a step after the one before it. Each chain costs a copy of dq.
        """
        band = self._band(slots, splits, is_ordered=True, is_mirrored=is_mirrored)
        tiles, steps = self._tiles // self._sequences, ceil_div(self._steps, splits)
        jobs, together = self.series * splits * self._tiles, min(tiles, max(slots // band, 1))
        bands = max(jobs / max(band * tiles, slots), 1)
        lead = self.tile.rows / self.tile.columns * self.group / splits if is_mirrored else 0
        work = jobs / slots * (steps + JOB_COST)
        copy = self.call.q.size * F32.itemsize / (STEP_BYTES * slots) + COPY_COST

        def lost(chains: int) -> float:
            waits = (together / chains - 1) * max(1 - lead * chains, 0)
            if is_mirrored:
                waits = max(waits, steps / 2 if self.call.mask.is_triangular and jobs > slots else 0)
            elif self.call.mask.is_triangular:
                waits *= bands  # Jobs that began apart end together, so each band waits afresh.
            else:  # Short jobs never get far enough apart.
                waits = max(waits, LINK_COST * bands * tiles / chains - work)
            # Only a clear gain is worth the memory.
            return waits if chains == 1 else waits + FINISH_COST + chains * copy + 0.02 * work

        chains = min((1 << n for n in range(together.bit_length())), key=lost)
        return lost(chains), band, is_mirrored, chains

    def _band(self, slots: int, splits: int, *, is_ordered: bool, is_mirrored: bool) -> int:
        series = max(self.series * splits, 1)
        return ceil_div(series, ceil_div(series, self._largest_band(slots, splits, is_ordered, is_mirrored)))

    def _largest_band(self, slots: int, splits: int, is_ordered: bool, is_mirrored: bool) -> int:
        """Two waves let short jobs fill the end, and give each ordered job a lead over the next."""
        two_waves = max(2 * slots // self._tiles, LEAST_BAND)
        is_triangular = self.call.mask.is_triangular
        if not is_ordered:
            return two_waves if is_triangular else 1
        if is_triangular and not is_mirrored:
            return two_waves
        columns = max(self._steps * self.tile.columns // splits, 1)
        series_bytes = columns * self.rows.shape[3] * (2 * self.rows.dtype.itemsize + F32.itemsize)
        return min(two_waves, max((MIRRORED_BAND_BYTES if is_mirrored else BAND_BYTES) // series_bytes, 1))

    # The estimates below take packed sequences to be of equal lengths.
    @property
    def _sequences(self) -> int:
        return max(self.packing["count"], 1) if self.call.cu_seqlens else 1

    @property
    def _tiles(self) -> int:
        return self._sequences * max(ceil_div(self.rows.shape[2], self._sequences * self.tile.rows), 1)

    @property
    def columns_met(self) -> int:
        """By the longest job."""
        return min(
            ceil_div(self.columns.shape[2], self._sequences), self.call.mask.most_keys + self.tile.rows
        )

    @property
    def has_short_jobs(self) -> bool:
        """Whether a split job has fewer steps than a series has jobs, so that their turns set the pace."""
        return self.splits > 1 and self._steps // self.splits < self._tiles // self._sequences

    @property
    def _steps(self) -> int:
        return ceil_div(self.columns_met, self.tile.columns) * self.group

    def _possible_splits(self, slots: int) -> range:
        most = min(MOST_SPLITS, MOST_SPLIT_WAVES * slots // max(self.series * self._tiles, 1), self._steps)
        return range(1, max(most, 1) + 1)

    def _steps_taken(self, splits: int, slots: int) -> float:
        jobs, overhead = self.series * self._tiles * splits, JOB_COST if splits == 1 else SPLIT_JOB_COST
        longest = ceil_div(self._steps, splits) + overhead
        if self.call.mask.is_triangular:
            taken = max(longest, jobs * (longest + overhead) / 2 / slots)
        else:
            taken = ceil_div(jobs, slots) * longest
        return taken if splits == 1 else 1.05 * taken + FINISH_COST  # Only a clear gain is worth the sums.
