"""Timing whole encoders, and checking the outputs that were timed."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cuspear.arrays import asarray, asnumpy
from cuspear.dtypes import F32, Array
from cuspear.graph import Graph, capture
from cuspear.kernels.attention import flash_tiling
from cuspear.kernels.gemm.hopper_tiles import HOPPER_TILES
from cuspear.kernels.gemm.portable import PORTABLE_TILES
from cuspear.models import GlmVisionTower, SamEncoder
from cuspear.profiler import compare, trace
from cuspear.profiler.tracing import by_kernel
from cuspear.runtime import raw
from cuspear.runtime.target import HOPPER, PORTABLE, Target, pinned
from cuspear.testing.case import ROUNDED_ONCE
from cuspear.testing.oracle import rms_error

TOWER_GRIDS = ((54, 70), (88, 114))  # Pages of 760 x 980 and 1240 x 1600 pixels.
PLANNED = "as planned"
ROUNDINGS = 16  # How many a whole network's RMS error may amount to.
WALL_CLOCK_RUNS = 3
HEAD_START_MS = 30.0  # Of queued work, so that a traced launch never finds the GPU idle.

Pins = Mapping[str, Mapping[str, Any]]  # The arguments of `pinned`, by the name of a variant.


@dataclass(frozen=True)
class Forward:
    """model(pixels, **bound), with the pixels on the host."""

    model: Any
    pixels: Array
    flops: int
    bound: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Variant:
    name: str
    ms: float
    error: float  # The RMS error over the RMS value, beside the same weights in float32.
    passed: bool


@dataclass(frozen=True)
class EncoderReport:
    variants: list[Variant]  # The first is the planned one.
    from_host_ms: float
    kernels: dict[str, tuple[int, float]]  # Launches and their milliseconds, the largest first.


def congruential(shape: tuple[int, ...]) -> Array:
    """Float32 values in +-0.1, from s = (1664525 s + 1013904223) mod 2^32 and s = 7."""
    multiplier, increment = 1664525, 1013904223
    states = np.array([7 * multiplier + increment], np.uint32)
    while states.size < math.prod(shape):  # Each pass doubles the length, and so the stride of the step.
        states = np.concatenate([states, states * np.uint32(multiplier) + np.uint32(increment)])
        multiplier, increment = multiplier**2 % 2**32, (multiplier + 1) * increment % 2**32
    return (((states[: math.prod(shape)] >> 8).astype(F32) / 2**24 - 0.5) * 0.2).reshape(shape)


def tower_flops(tower: GlmVisionTower, patches: int) -> int:
    dim, out = tower.dim, tower.out_dim
    per_patch = tower.patch_dim * dim + tower.depth * dim * (4 * dim + 3 * tower.mlp_dim + 2 * patches)
    per_cell = out * (tower.merge**2 * dim + out + 3 * tower.merger_dim)
    return 2 * (patches * per_patch + patches // tower.merge**2 * per_cell)


def tower_forward(tower: GlmVisionTower, rows: int, columns: int) -> Forward:
    patches = congruential((rows * columns, tower.patch_dim))
    return Forward(tower, patches, tower_flops(tower, len(patches)), {"grid_thw": [[1, rows, columns]]})


def sam_flops(sam: SamEncoder) -> int:
    dim, out, tokens = sam.dim, sam.out_channels, (sam.image_size // sam.patch_size) ** 2
    keys = sum(
        sam.window**2 if sam.window and i not in sam.global_layers else tokens for i in range(sam.depth)
    )
    layers = dim * (sam.depth * (4 * dim + 2 * sam.mlp_dim) + 2 * keys)
    return 2 * tokens * (3 * sam.patch_size**2 * dim + layers + out * (dim + 9 * out))


def sam_forward(sam: SamEncoder) -> Forward:
    return Forward(sam, congruential((1, 3, sam.image_size, sam.image_size)), sam_flops(sam))


def gemm_pins(target: Target) -> Pins:
    """Each tile for all the products at once. A product that it does not fit keeps its planned tile."""
    tiles = HOPPER_TILES if target.backend == HOPPER else PORTABLE_TILES
    return {f"GEMM {tile}": {"gemm": tile} for tile in tiles}


def attention_pins(head_dim: int, target: Target) -> Pins:
    """The Hopper kernel's tiles, and the portable one's from one warp to eight."""
    dim = flash_tiling.padded_dim(head_dim)
    tiles = [*next(tiles for most, tiles in flash_tiling.HOPPER_TILES.items() if most >= dim)]
    tiles = tiles if target.backend == HOPPER else []
    keys, row_counts = (64, (16, 32, 64, 128)) if dim <= 128 else (32, (16, 32, 64))
    tiles += [flash_tiling.Tile(PORTABLE, rows, keys, warps=min(rows // 16, 4)) for rows in row_counts]
    return {
        f"attention {tile.rows} rows x {tile.keys} keys, {tile.kernel}": {"flash": tile} for tile in tiles
    }


def run_encoder(forward: Forward, pins: Pins) -> EncoderReport:
    """Time a graph of the forward as planned and under each of `pins`, and split the first by kernel."""
    model, dtype = forward.model, forward.model.dtype
    with raw.using_device(model.device):
        pixels = asarray(forward.pixels, dtype=dtype, device=model.device)
        expected = asnumpy(model.to(dtype=F32)(pixels, **forward.bound))  # By the float32 kernels.
        model.to(dtype=dtype)

        graphs, outputs = {}, {}
        for name, choices in {PLANNED: {}, **pins}.items():
            with pinned(**choices):
                graphs[name] = capture(model, pixels, **forward.bound)
            outputs[name] = graphs[name](pixels)  # Each replay writes here again.
        timed = compare(graphs, pixels, device=model.device)
        errors = {name: rms_error(asnumpy(output), expected) for name, output in outputs.items()}
        allowed = ROUNDINGS * ROUNDED_ONCE[dtype] if np.isfinite(expected).all() else -1.0
        return EncoderReport(
            [Variant(name, timed[name].ms, error, error <= allowed) for name, error in errors.items()],
            _wall_clock_ms(forward),
            _by_kernel(forward, pixels, graphs[PLANNED], timed[PLANNED].ms),
        )


def _wall_clock_ms(forward: Forward) -> float:
    ends = []
    for _ in range(1 + WALL_CLOCK_RUNS):  # The first warms up.
        forward.model(forward.pixels, **forward.bound)
        raw.synchronize()
        ends.append(time.perf_counter())
    return (ends[-1] - ends[0]) * 1e3 / WALL_CLOCK_RUNS


def _by_kernel(forward: Forward, pixels: Array, graph: Graph, ms: float) -> dict[str, tuple[int, float]]:
    for _ in range(math.ceil(HEAD_START_MS / ms)):
        graph(pixels)
    with trace() as launches:
        forward.model(pixels, **forward.bound)
    return by_kernel(launches)
