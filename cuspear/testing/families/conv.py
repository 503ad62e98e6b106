"""Cases for the short convolution, among them that prefill, decode and the fused launch give equal bits."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from cuspear.dtypes import BF16, F16, F32, F64, I32, Array, DType
from cuspear.ops.conv import causal_conv1d, causal_conv1d_planes
from cuspear.ops.dispatch import copy
from cuspear.testing.case import Benchmark, Case, Draw, Family, Inputs, Outputs

PACKING = (0, 0, 1, 3, 3, 19, 36, 100, 132)  # Of 150 tokens, so some are left over.

# The bit-identity test of memra-engine's three-plane kernel, and its answers from float64 NumPy.
PLANES, CHANNELS, STEPS = 3, 8192, 6
KNOWN_ANSWERS = {  # By step: q's first output, k's first, v's last, and the sum of all.
    0: (0.4866509, -0.2629129, 0.1531131, 2830.756),
    5: (0.0382038, -0.2573987, -0.2747697, 4988.355),
}


def _case(
    dtype: DType,
    size: tuple[int, int],
    planes: Sequence[int],
    *,
    width: int = 4,
    activation: str | None = "silu",
    weight_dtype: DType | None = None,
    bias: bool = False,
    state_dtype: DType | None = None,
    packing: Sequence[int] = (),
    strided: bool = False,
    channels_first: Sequence[str] = (),
) -> Case:
    """The planes are column ranges of one array. `strided` also keeps W slots of state and passes W - 1.

    Those of x and out that `channels_first` names are views of [B,C,T].
    """
    channels, edges = sum(planes), list(itertools.accumulate(planes, initial=0))

    def inputs(draw: Draw) -> Inputs:
        drawn = {
            "x": draw.normal((*size, channels), dtype),
            "weight": draw.normal((channels, width), weight_dtype or dtype, 0.5),
        }
        if bias:
            drawn["bias"] = draw.normal((channels,), weight_dtype or dtype)
        if state_dtype:
            rows = len(packing) - 1 if packing else size[0]
            drawn["state"] = draw.normal((rows, channels, width - 1 + strided), state_dtype)
        if packing:
            drawn["cu_seqlens"] = draw.exactly(packing, I32)
        return drawn

    def run(x: Array, weight: Array, state: Array = None, **others: Array) -> Outputs:
        kept = {} if state is None else {"state": state}
        if strided:
            x, weight, state = x[:, ::-1, ::-1], weight[:, ::-1], state[..., 1:]
        if "x" in channels_first:
            x = x.reshape(size[0], channels, size[1]).swapaxes(1, 2)
        if "out" in channels_first:
            others["out"] = copy(x.swapaxes(1, 2)).swapaxes(1, 2)
        if len(planes) == 1:
            return {"y": causal_conv1d(x, weight, activation=activation, state=state, **others), **kept}
        xs = [x[..., start:end] for start, end in itertools.pairwise(edges)]
        ys = causal_conv1d_planes(xs, weight, activation=activation, state=state, **others)
        return {f"y{index}": y for index, y in enumerate(ys)} | kept

    traits = {
        f"width {width}": width != 4,
        "no activation": activation is None,
        f"{weight_dtype} weights": weight_dtype is not None,
        "bias": bias,
        "packed": bool(packing),
        f"{state_dtype} state": state_dtype is not None,
        "strided": strided,
        f"{' and '.join(channels_first)} channels first": bool(channels_first),
    }
    title = f"conv {dtype} {size[0]}x{size[1]}x{'+'.join(map(str, planes))}"
    name = ", ".join([title, *itertools.compress(traits, traits.values())])
    return Case(name, inputs, run, launches=None if "out" in channels_first else 1)


def lcg(count: int, seed: int, amplitude: float) -> Array:
    """Values in +-amplitude from s <- a s + c modulo 2^64, whose n-th s is a^n s + (1 + a + ...) c."""
    powers = np.cumprod(np.full(count, 6364136223846793005, np.uint64))
    sums = np.cumsum(powers) - powers + np.uint64(1)
    states = powers * np.uint64(seed) + sums * np.uint64(1442695040888963407)
    return ((states >> np.uint64(40)).astype(F32) / 2**24 * 2 - 1) * amplitude


def _identity_inputs(draw: Draw) -> Inputs:
    steps = [[lcg(CHANNELS, 0x7E57 + 7 * i + plane, 2.1) for i in range(STEPS)] for plane in range(PLANES)]
    return {
        "x": draw.exactly(np.array(steps)[:, None], F32),  # [plane, 1, step, channel]
        "weight": draw.exactly(lcg(12 * CHANNELS, 0xC0FFEE, 0.7).reshape(-1, 4), F32),
        "ring": draw.exactly(lcg(9 * CHANNELS, 0x51DE, 1.3).reshape(1, -1, 3), F32),
    }


def _run_three_ways(x: Array, weight: Array, ring: Array) -> Outputs:
    """Step by step with a launch for each plane; the same with one for all; and all steps in one launch."""
    rings = {way: copy(ring) for way in ("separate", "fused", "prefill")}
    outputs: Outputs = {}
    for step in range(STEPS):
        xs = [plane[:, step : step + 1] for plane in x]
        fused = causal_conv1d_planes(xs, weight, activation="silu", state=rings["fused"])
        for plane in range(PLANES):
            rows = slice(plane * CHANNELS, (plane + 1) * CHANNELS)
            alone = causal_conv1d(
                xs[plane], weight[rows], activation="silu", state=rings["separate"][:, rows]
            )
            outputs |= {f"separate y{plane} {step}": alone, f"fused y{plane} {step}": fused[plane]}
        outputs |= {f"{way} ring {step}": copy(rings[way]) for way in ("separate", "fused")}
    whole = causal_conv1d_planes(list(x), weight, activation="silu", state=rings["prefill"])
    for plane, step in itertools.product(range(PLANES), range(STEPS)):
        outputs[f"prefill y{plane} {step}"] = whole[plane][:, step : step + 1]
    return outputs | {f"prefill ring {STEPS - 1}": rings["prefill"]}


def _identity_faults(outputs: Outputs) -> list[str]:
    faults = []
    for name, output in outputs.items():
        twin = f"fused {name.partition(' ')[2]}"
        if output.tobytes() != outputs[twin].tobytes():
            faults.append(f"{name} and {twin} have different bits")
        if 2 * np.count_nonzero(output) <= output.size:
            faults.append(f"half of {name} is zero")
    for step, answers in KNOWN_ANSWERS.items():
        q, k, v = (outputs[f"fused y{plane} {step}"].ravel().astype(F64) for plane in range(PLANES))
        got = [q[0], k[0], v[-1], (q + k + v).sum()]
        if not np.allclose(got, answers, rtol=1e-6, atol=5e-7):
            faults.append(f"step {step} gives {np.array(got).tolist()}, and the known answers are {answers}")
    return faults


BIT_IDENTITY = Case(
    "conv bit identity of separate, fused and prefill launches",
    _identity_inputs,
    _run_three_ways,
    faults=_identity_faults,
    # Three rings are copied; each step is one fused launch, one for each plane and two copies; one prefill.
    launches=3 + STEPS * (1 + PLANES + 2) + 1,
)


def _cases() -> Iterator[Case]:
    yield BIT_IDENTITY
    yield _case(BF16, (3, 131), [520])
    yield _case(BF16, (1, 150), [72], packing=PACKING)
    yield _case(BF16, (1, 150), [72], packing=PACKING, state_dtype=F32)
    for tokens in (1, 2, 16, 17, 50):
        yield _case(BF16, (5, tokens), [128, 128, 264], state_dtype=F32)
    yield _case(BF16, (1, 150), [128, 128, 264], packing=PACKING, state_dtype=F32)
    yield _case(BF16, (2, 37), [24], state_dtype=F32, strided=True)
    yield _case(BF16, (2, 1), [24], state_dtype=BF16, strided=True)
    yield _case(F16, (2, 40), [40], width=3, weight_dtype=F32, bias=True, state_dtype=F16)
    yield _case(BF16, (2, 35), [16], width=1, state_dtype=F32)
    yield _case(BF16, (1, 150), [48], width=9, bias=True, packing=PACKING, state_dtype=F32)
    yield _case(F32, (3, 1), [6, 10], width=9, state_dtype=F32)
    yield _case(F32, (3, 33), [37], width=2, activation=None, bias=True, state_dtype=F32)
    yield _case(BF16, (1, 150), [136, 128], packing=PACKING)
    yield _case(F16, (1, 150), [70], width=9, bias=True, packing=sorted([*range(0, 120, 3), *[50] * 40]))
    yield _case(BF16, (2, 200), [72], channels_first=["x"])
    yield _case(BF16, (1, 151), [128, 32, 70], packing=PACKING, state_dtype=F32, channels_first=["x"])
    yield _case(F16, (1, 151), [37], width=9, bias=True, packing=PACKING, channels_first=["x", "out"])
    yield _case(BF16, (2, 131), [72], state_dtype=F32, channels_first=["x", "out"])
    yield _case(F32, (2, 131), [40], state_dtype=F32, channels_first=["x", "out"])
    yield _case(BF16, (2, 40), [40], channels_first=["out"])


def _benchmark(size: tuple[int, int], planes: Sequence[int], state_dtype: DType | None = None) -> Benchmark:
    def first_tokens(arrays: dict[str, Array]) -> dict[str, Array]:
        return {name: x if name in ("weight", "state") else x[:, :100] for name, x in arrays.items()}

    batch, tokens = size
    kept = 2 * batch * 3 * state_dtype.itemsize if state_dtype else 0
    return Benchmark(
        _case(BF16, size, planes, state_dtype=state_dtype),
        lambda inputs, outputs: (first_tokens(inputs), first_tokens(outputs)),
        nbytes=sum(planes) * ((2 * batch * tokens + 4) * BF16.itemsize + kept),
    )


PREFILL, DECODE = _benchmark((1, 8192), [8192]), _benchmark((1, 1), [8192] * 3, F32)

FAMILY = Family("conv", list(_cases()), [PREFILL, DECODE, _benchmark((64, 1), [8192] * 3, F32)])
