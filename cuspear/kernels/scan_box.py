"""Boxes, in which the recurrence goes through shared memory; see cuda_src/swr/box.cuh.

Tensors here are [batch, token, head, channel], whatever their order in memory.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from cuspear.dtypes import Shape
from cuspear.kernels.divisor import divisor
from cuspear.kernels.scan import STEPS, Patch, Sequences
from cuspear.runtime.plan import ceil_div, next_power_of_two, round_up
from cuspear.runtime.target import HOPPER_ARCH
from cuspear.runtime.tensor import VECTOR_BYTES, Tensor

BATCH, TOKEN, HEAD, CHANNEL = range(4)
THREADS = 128
# A box cut from a longer row has this many, so that the blocks around it add little and its runs are long.
CUT_TOKENS, TIME_MAJOR_CUT_TOKENS = 64, 128
MAX_TOKENS = 512  # Of all its rows, since each may start a block.
MAX_SHARED_BYTES = 75 * 1024  # Three fit on an SM.
LISTED_BLOCK_BYTES = 16
RAGGED_TOKENS = 128  # Boxes are faster for unaligned time-major rows up to here, going forward.
MOST_CHANNELS = 5  # Of a thread.
# How many blocks before and after a box each array is read.
REACH = {"a": (1, 1), "u": (1, 0), "dy": (0, 1)}


class Lanes(NamedTuple):
    """How threads share a head, which sets the order of the sum in da."""

    threads: int
    channels: int  # Of each.
    interleaved: bool = False

    @classmethod
    def of(cls, backward_patch: Patch, u: Tensor) -> "Lanes":
        """As in that patch, so that da has the same bits. But an odd width would leave each one channel."""
        dim = u.shape[CHANNEL]
        if not _is_odd(backward_patch, u):
            return cls(backward_patch.lanes(dim), backward_patch.channels)
        threads = min(next_power_of_two(ceil_div(dim, MOST_CHANNELS)), 32)
        return cls(threads, ceil_div(dim, threads * ceil_div(dim, threads * MOST_CHANNELS)), interleaved=True)

    def parts(self, dim: int) -> int:
        return ceil_div(dim, self.threads * self.channels)

    def options(self, patch: Patch, arch: str) -> dict[str, Any]:
        """For the kernel that stands in for `patch`. Only on Hopper does the backward fit 128 registers."""
        resident = 6 if not patch.backward else 4 if arch == HOPPER_ARCH else 2
        return {
            "kTimeMajor": patch.time_major,
            "kLanes": self.threads,
            "kChannels": self.channels,
            "kInterleaved": self.interleaved,
            "kThreads": THREADS,
            "kResident": resident,
        }


def suits_boxes(patch: Patch, sequences: Sequences, *data: Tensor) -> bool:
    """Whether boxes, which take more instructions for a whole block, would be faster than `patch`."""
    batch, tokens, _, dim = data[0].shape
    length = batch * tokens / max(sequences.count, 1)
    if dim == 0:
        return False
    if not patch.time_major:
        has_runs = dim == 1 or all(x.strides[CHANNEL] == 1 for x in data)
        return has_runs and (length < STEPS / 2 or (patch.backward and _is_odd(patch, data[0])))
    if not sequences.is_packed and all(x.is_vectorized(TOKEN) for x in data):
        return length < STEPS
    # A patch writes the unaligned ends of each sequence one value at a time.
    limit = RAGGED_TOKENS / (2 if patch.backward else 1)
    if sequences.is_packed:
        return length < limit / 4
    # In a box, rows of an even length meet on fewer banks, which the backward's many reads feel.
    return length < (limit / 2 if patch.backward and tokens % 2 == 0 else limit)


def _is_odd(patch: Patch, u: Tensor) -> bool:
    """Whether the patch would take a wide head two bytes at a time, whatever its alignment."""
    dim = u.shape[CHANNEL]
    return not patch.time_major and u.dtype.itemsize == 2 and dim % 2 == 1 and dim > MOST_CHANNELS


def cover_with_boxes(
    arrays: dict[str, Tensor], sequences: Sequences, lanes: Lanes, time_major: bool
) -> dict[str, Any]:
    """The grid, block and shared memory of a launch, its `arrays` as staged, its `boxes` and `listing`."""
    a, whole = arrays["a"], arrays["u"].shape
    arrays = arrays | {"a": a[..., None].broadcast_to((*a.shape, lanes.parts(whole[CHANNEL])))}
    gates = THREADS * STEPS // lanes.threads  # One whole block for each thread.
    packing, position = sequences.fields["packing"], sequences.fields["position"]
    while True:  # Short runs may need further tries, since each takes whole chunks.
        size = _box_size(whole, lanes, gates, TIME_MAJOR_CUT_TOKENS if time_major else CUT_TOKENS)
        is_cut = size[TOKEN] < whole[TOKEN]
        overhang = STEPS - 1 if is_cut and (sequences.is_packed or position.size) else 0
        stagings, byte = {}, 0
        for name, array in arrays.items():
            before, after = (STEPS * blocks * is_cut for blocks in REACH.get(name, (0, 0)))
            channels = 1 if name in ("a", "da") else size[CHANNEL]
            box = _Box(array, (*size[:CHANNEL], channels), before, overhang + after, time_major)
            stagings[name], byte = box.staged_from(byte)
        capacity = size[TOKEN] if sequences.is_packed else size[BATCH] * (ceil_div(size[TOKEN], STEPS) + 1)
        shared_bytes = byte + capacity * LISTED_BLOCK_BYTES
        if shared_bytes <= MAX_SHARED_BYTES:
            break
        gates = gates * 3 // 4

    counts = [ceil_div(n, step) for n, step in zip(whole, size, strict=True)]
    boxes = {
        "whole": _index(whole),
        "size": _index(size),
        "of_tokens": divisor(counts[TOKEN]),
        "of_heads": divisor(counts[HEAD]),
        "of_channels": divisor(counts[CHANNEL]),
        "overhang": overhang,
    }
    listing = {
        "packing": packing,
        "position": position,
        "columns": divisor(size[HEAD] * lanes.threads),
        "byte": byte,
        "capacity": capacity,
    }
    launch = {"grid": math.prod(counts), "block": THREADS, "shared_bytes": shared_bytes}
    return {**launch, **stagings, "boxes": boxes, "listing": listing}


def _box_size(whole: Shape, lanes: Lanes, gates: int, cut: int) -> Shape:
    """For up to `gates` tokens of a head: whole rows if short, of as many heads and then sequences as fit."""
    batch, tokens, heads, dim = whole
    most_tokens = min(gates, MAX_TOKENS)
    is_whole = tokens <= min(most_tokens, max(2 * cut, gates // heads))
    most_heads = max(gates // (tokens if is_whole else cut), 1)
    # With a power of two, fewer warps have parts of two blocks, whose lengths may differ.
    box_heads = heads if heads <= most_heads else 1 << most_heads.bit_length() - 1
    most_tokens = min(gates // box_heads, most_tokens)
    channels = min(lanes.threads * lanes.channels, dim)
    if not is_whole:
        return 1, max(most_tokens // STEPS, 1) * STEPS, box_heads, channels
    return min(batch, most_tokens // tokens) if box_heads == heads else 1, tokens, box_heads, channels


@dataclass
class _Box:
    """One array's box."""

    array: Tensor
    size: Shape
    before: int  # The further tokens that it holds.
    after: int
    time_major: bool

    def staged_from(self, byte: int) -> tuple[dict[str, Any], int]:
        """The struct Staging for shared memory from `byte` on, and the byte where that ends."""
        array, size = self.array, self.size
        chunk = VECTOR_BYTES // array.dtype.itemsize
        held = (size[BATCH], self.before + size[TOKEN] + self.after, *size[HEAD:])
        order = (TOKEN, CHANNEL, HEAD, BATCH) if self.time_major else (CHANNEL, HEAD, TOKEN, BATCH)
        padded = self._padded_axis()
        run_axes = self._end_of_merging(order, 0, 1, padded)
        row_axis = order[min(run_axes, 3)]
        row_axes = self._end_of_merging(order, min(run_axes, 3), array.strides[row_axis], padded)
        run = math.prod(held[axis] for axis in order[:run_axes])
        slack = 0 if self._runs_start_chunks(order[:run_axes], chunk) else chunk - 1
        chunks = ceil_div(run + slack, chunk)

        strides, length = [0] * 4, 1
        for k, axis in enumerate(order):
            if k == run_axes:
                length += slack  # No two runs share a chunk.
            if k == run_axes or k >= row_axes:
                length += (array.strides[axis] - length) % chunk
                is_padded = axis == padded or (self.time_major and axis == CHANNEL)
                length += chunk * (is_padded and length // chunk % 2 == 0)
            strides[axis] = length
            length *= held[axis]
        staging = {
            "array": array,
            "stride": _index(strides),
            "byte": byte + self.before * strides[TOKEN] * array.dtype.itemsize,
            "run_axes": run_axes,
            "row_axes": row_axes,
            "row_axis": row_axis,
            "row_stride": strides[row_axis],
            "chunks": divisor(chunks),
        }
        return staging, byte + round_up(length + slack, chunk) * array.dtype.itemsize

    def _padded_axis(self) -> int | None:
        """The axis that gets a stride of an odd number of chunks, or a warp would meet on few banks."""
        batch, _, heads, channels = self.size
        if channels % 8:
            return None
        if self.time_major and heads > 1:
            return HEAD
        return BATCH if batch > 1 and heads * channels <= 64 else None

    def _end_of_merging(self, order: Shape, first: int, stride: int, padded: int | None) -> int:
        """Where the axes from `first` in memory order stop being one axis of that stride."""
        is_whole = True
        for k, axis in enumerate(order[first:], first):
            follows = is_whole and self.array.strides[axis] == stride and axis != padded
            if k > first and self.size[axis] > 1 and not follows:
                return k
            stride *= self.size[axis]
            is_whole &= self.size[axis] in (1, self.array.shape[axis])
        return 4

    def _runs_start_chunks(self, run: Shape, chunk: int) -> bool:
        array = self.array
        steps = [
            stride * size * (size < whole) if axis in run else stride
            for axis, (stride, size, whole) in enumerate(
                zip(array.strides, self.size, array.shape, strict=True)
            )
        ]
        return math.gcd(chunk, (array.misalignment + array.offset) // array.dtype.itemsize, *steps) == chunk


def _index(values: Any) -> dict[str, int]:
    return dict(zip(("batch", "token", "head", "channel"), values, strict=True))
