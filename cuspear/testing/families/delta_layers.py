"""Cases for what nn.KDA and nn.GatedDeltaNet do between their projections. They belong to the family kda."""

import itertools
from collections.abc import Iterator, Sequence

from cuspear.delta_layout import Layout
from cuspear.dtypes import BF16, F32, I32, Array, DType
from cuspear.ops.delta_layer import GATED_DELTANET_MIX, KDA_MIX
from cuspear.testing.case import Benchmark, Case, Draw, Inputs, Outputs

# In 16 bits, q, k, v, the gates and the delta rule's output are each rounded on the way.
TOLERANCES = {BF16: 0.025, F32: 2e-5}


def _case(
    layout: Layout,
    size: tuple[int, int],
    *,
    dtype: DType = BF16,
    lower_bound: float | None = None,
    stateful: bool = True,
    packing: Sequence[int] = (),
    launches: int | None = None,
) -> Case:
    heads, dim, low_rank = layout.heads, layout.dim, layout.low_rank_gates
    op = KDA_MIX if low_rank else GATED_DELTANET_MIX

    def inputs(draw: Draw) -> Inputs:
        drawn = {
            "projected": draw.normal((*size, layout.total), dtype),
            "conv_weight": draw.normal((layout.conv_channels, 1, 4), F32, 0.5),
            "A_log": draw.uniform((heads,), F32, -0.5, 1.0),
            "dt_bias": draw.uniform((heads * dim if low_rank else heads,), F32, -6.0, 0.0),
            "norm_weight": draw.uniform((dim,), dtype, 0.5, 1.5),
        }
        if low_rank:
            drawn["gate_weight"] = draw.normal((2 * heads * dim, dim), dtype, dim**-0.5)
        if stateful:
            rows = len(packing) - 1 if packing else size[0]
            drawn["conv_state"] = draw.normal((rows, layout.conv_channels, 3), F32)
            drawn["state"] = draw.normal((rows, heads, dim, dim), F32, 0.1)
        if packing:
            drawn["cu_seqlens"] = draw.exactly(packing, I32)
        return drawn

    def run(**given: Array) -> Outputs:
        arrays = dict.fromkeys(["gate_weight", "conv_state", "state", "cu_seqlens"]) | given
        z = op(arrays, layout=layout, lower_bound=lower_bound, eps=1e-5)
        return {"z": z} | {name: given[name] for name in ("conv_state", "state") if stateful}

    traits = {
        f"{layout.key_heads} key heads": layout.group > 1,
        "bounded gate": lower_bound is not None,
        "packed": bool(packing),
        "with state": stateful,
    }
    title = f"{op.name} layer {dtype} {size[0]}x{size[1]}x{heads}x{dim}"
    name = ", ".join([title, *itertools.compress(traits, traits.values())])
    return Case(name, inputs, run, TOLERANCES[dtype], launches=launches)


def cases() -> Iterator[Case]:
    kimi, qwen = Layout(2, 2, 128, low_rank_gates=True), Layout(4, 2, 128, low_rank_gates=False)
    yield _case(kimi, (1, 1), launches=1)
    yield _case(kimi, (3, 1), lower_bound=-5.0, launches=1)
    yield _case(kimi, (7, 1))  # Enough for 2 SMs to project the gates in a launch of their own.
    yield _case(Layout(1, 1, 64, low_rank_gates=True), (2, 1), dtype=F32, launches=1)
    yield _case(qwen, (3, 1), launches=1)
    yield _case(kimi, (2, 70), lower_bound=-5.0, stateful=False)
    yield _case(qwen, (1, 90), packing=(0, 1, 1, 70, 88))
    yield _case(Layout(3, 3, 20, low_rank_gates=False), (2, 1), dtype=F32)


def benchmarks() -> Iterator[Benchmark]:
    """Decode steps at the sizes of GLM-5.3-Flash and Qwen3-Next, checked on the last sequence."""

    def last_sequence(arrays: dict[str, Array]) -> dict[str, Array]:
        rowwise = ("projected", "conv_state", "state", "z")
        return {name: x[-1:] if name in rowwise else x for name, x in arrays.items()}

    glm, qwen = Layout(64, 64, 128, low_rank_gates=True), Layout(32, 16, 128, low_rank_gates=False)
    for (layout, lower_bound), batch in itertools.product([(glm, -5.0), (qwen, None)], (1, 64)):
        kept = layout.heads * layout.dim**2 + 3 * layout.conv_channels
        yield Benchmark(
            _case(layout, (batch, 1), lower_bound=lower_bound),
            lambda inputs, outputs: (last_sequence(inputs), last_sequence(outputs)),
            nbytes=batch * (2 * kept * F32.itemsize + layout.total * BF16.itemsize),
        )
