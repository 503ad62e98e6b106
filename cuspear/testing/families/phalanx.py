"""Cases for the kernels of the Phalanx layer."""

import itertools
from collections.abc import Callable, Iterator, Sequence

from cuspear.dtypes import BF16, F16, F32, I32, Array, DType
from cuspear.ops.linear import linear
from cuspear.ops.phalanx import mix, mix_vjp, project_and_mix
from cuspear.phalanx_layout import Widths
from cuspear.state import State
from cuspear.testing.case import ROUNDED_ONCE, Benchmark, Case, Draw, Family, Inputs, Outputs
from cuspear.testing.families.swr import CROWDED, MANY_PACKED, PACKING, draw_state

FULL, GROUPED, WIDE, ODD = Widths(8, 8, 16), Widths(6, 2, 16), Widths(2, 1, 80), Widths(3, 3, 5)
DIM_512 = Widths(32, 32, 16)


def _case(
    kind: str,
    dtype: DType,
    size: tuple[int, int],
    widths: Widths,
    *,
    passes: int = 2,
    packing: Sequence[int] = (),
    stateful: bool = False,
) -> Case:
    """`kind` is "mix", "mix backward", or "project and mix" or "forward", which start from x."""
    batch, tokens = size
    dim = widths.heads * widths.head_dim
    projects = kind in ("project and mix", "forward")

    def inputs(draw: Draw) -> Inputs:
        if projects:
            drawn = {
                "x": draw.normal((batch, tokens, dim), dtype),
                "weight": draw.normal((widths.total, dim), dtype, dim**-0.5),
                "bias": draw.uniform((widths.total,), dtype, 0.0, 3.0),  # Keeps many gates near 1.
            }
        else:
            drawn = {"x": draw.uniform((batch, tokens, widths.total), dtype, -2.0, 4.0)}
        if kind == "forward":
            drawn["weight_out"] = draw.normal((dim, dim), dtype, dim**-0.5)
        if kind == "mix backward":
            drawn["dz"] = draw.normal((batch, tokens, dim), dtype)
        if packing:
            drawn["cu_seqlens"] = draw.exactly(packing, I32)
        if stateful:
            drawn |= draw_state(draw, len(packing) - 1 if packing else batch, widths.heads, widths.head_dim)
        return drawn

    def run(x: Array, cu_seqlens: Array = None, **given: Array) -> Outputs:
        if kind == "mix backward":
            gradient = mix_vjp(x, widths, passes=passes, cu_seqlens=cu_seqlens)[1](given["dz"])
            return {f"d{name}": gradient[..., columns] for name, columns in widths.columns.items()}
        updated = {name: given[name] for name in ("sums", "position") if stateful}
        state = State(**updated) if stateful else None
        if not projects:
            return {"z": mix(x, widths, passes=passes, state=state, cu_seqlens=cu_seqlens), **updated}
        weight, bias = given["weight"], given["bias"]
        z = project_and_mix(x, weight, bias, widths, passes=passes, state=state, cu_seqlens=cu_seqlens)
        return {"out": linear(z, given["weight_out"])} if kind == "forward" else {"z": z, **updated}

    traits = {
        f"{widths.kv_heads} groups": widths.kv_heads != widths.heads,
        f"head dim {widths.head_dim}": widths.head_dim != 16,
        "one pass": passes == 1,
        "packed": bool(packing),
        "with state": stateful,
    }
    name = ", ".join(
        [f"phalanx {kind} {dtype} {batch}x{tokens}x{dim}", *itertools.compress(traits, traits.values())]
    )
    # The projection is rounded too, and z is a product of three of its slices.
    return Case(name, inputs, run, tolerance=4 * ROUNDED_ONCE[dtype] if projects else None)


def _cases() -> Iterator[Case]:
    for kind in ("mix", "mix backward", "project and mix"):
        yield _case(kind, BF16, (3, 128), FULL)
        yield _case(kind, BF16, (2, 333), FULL)
        yield _case(kind, BF16, (2, 50), FULL, passes=1)
        yield _case(kind, BF16, (1, 310), FULL, packing=PACKING)
        yield _case(kind, BF16, (1, 710), FULL, packing=MANY_PACKED)
        yield _case(kind, F16, (2, 171), GROUPED)
        yield _case(kind, F32, (2, 37), WIDE)
        yield _case(kind, BF16, (2, 37), ODD)
    for kind in ("mix", "mix backward"):  # These go in bundles, at least on few SMs.
        yield _case(kind, BF16, (1, 9000), FULL, packing=CROWDED)
        yield _case(kind, F16, (1, 9000), GROUPED, packing=CROWDED)
        yield _case(kind, BF16, (400, 5), Widths(2, 2, 48))
        yield _case(kind, F32, (1500, 1), ODD)
    yield _case("mix backward", BF16, (1, 310), Widths(2, 2, 48), packing=PACKING)
    yield _case("mix backward", BF16, (2, 333), Widths(2, 2, 8))
    yield _case("mix backward", BF16, (1, 310), Widths(24, 2, 16), packing=PACKING)
    yield _case("mix backward", BF16, (2, 171), Widths(6, 3, 16), passes=1)
    yield _case("mix backward", BF16, (2, 333), Widths(4, 1, 6))
    for kind in ("mix", "project and mix"):
        yield _case(kind, BF16, (5, 1), FULL, stateful=True)
        yield _case(kind, F16, (5, 3), GROUPED, stateful=True)
        yield _case(kind, BF16, (5, 150), FULL, stateful=True)
        yield _case(kind, BF16, (1, 310), FULL, packing=PACKING, stateful=True)


def _benchmark(kind: str, size: tuple[int, int]) -> Benchmark:
    batch, tokens = size
    dim = DIM_512.heads * DIM_512.head_dim

    def corner(arrays: dict[str, Array]) -> dict[str, Array]:
        """The start of the first and the last sequence: no result there depends on a later block."""
        return {name: x[:: batch - 1, :512] if x.ndim == 3 else x for name, x in arrays.items()}

    def pullback_alone(x: Array, dz: Array) -> Callable[[], Outputs]:
        pullback = mix_vjp(x, DIM_512)[1]
        return lambda: {"dv": pullback(dz)[..., DIM_512.columns["v"]]}

    moved = {"mix": DIM_512.total + dim, "mix backward": 2 * DIM_512.total + dim, "forward": 2 * dim}[kind]
    return Benchmark(
        _case(kind, BF16, size, DIM_512),
        lambda inputs, outputs: (corner(inputs), corner(outputs)),
        nbytes=batch * tokens * moved * BF16.itemsize,
        flops=2 * batch * tokens * dim * (DIM_512.total + dim) if kind == "forward" else 0,
        timed=pullback_alone if kind == "mix backward" else None,
    )


FAMILY = Family(
    "phalanx",
    list(_cases()),
    [
        _benchmark("mix", (1024, 128)),
        _benchmark("mix backward", (1024, 128)),
        _benchmark("forward", (1024, 128)),
        _benchmark("forward", (16, 8192)),
    ],
)
