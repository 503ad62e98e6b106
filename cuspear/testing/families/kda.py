"""Cases for the delta rule, on each kernel. Decays are slow enough that a wrong state shows."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cuspear.dtypes import BF16, F16, F32, I32, Array, DType
from cuspear.kernels.kda import CHUNKED, FEW_TOKENS, RECURRENT
from cuspear.ops.kda import kda
from cuspear.runtime.target import pinned
from cuspear.testing.case import Benchmark, Case, Draw, Family, Inputs, Outputs
from cuspear.testing.families import delta_layers

PACKING = (0, 0, 5, 69, 69, 85, 230, 231)  # Of 240 tokens, so some are left over.
SHORT_PACKING = (0, *itertools.accumulate([3, 0, 16, 17, 1, 0, 0, 9] * 5))
UNEVEN_PACKING = (
    0,
    *itertools.accumulate([1200, 3, 0, 40, 750, 8, 9, 1]),
)  # Of 2020. Two are scanned in segments.
LOWER_BOUND = -5.0
# Tensor cores take their operands in 16 bits, so the chunked kernels round more than once.
CHUNKED_TOLERANCE, RMS_TOLERANCE = 0.015, 0.005

# How g is drawn. The first two are raw gates, and the others log decays.
BOUNDED, SOFTPLUS, GIVEN, STEEP, NO_DECAY = "bounded", "softplus", "given", "steep", "no"


@dataclass(frozen=True)
class Problem:
    """One call of `kda`."""

    batch: int
    tokens: int
    heads: int
    gate: str = BOUNDED
    key_heads: int | None = None
    key_dim: int = 128
    value_dim: int = 128
    dtype: DType = BF16
    head_gates: bool = False  # Gated DeltaNet.
    repeated_keys: bool = False
    stateful: bool = False
    values_first: bool = False  # The state lies in memory as FLA's layer keeps it.
    packing: Sequence[int] = ()

    @property
    def name(self) -> str:
        traits = {
            f"{self.key_heads} key heads": self.key_heads is not None,
            "one a head": self.head_gates,
            "repeated keys": self.repeated_keys,
            "packed": bool(self.packing),
            "with state": self.stateful,
            "values first": self.values_first,
        }
        size = f"{self.batch}x{self.tokens}x{self.heads}x{self.key_dim}x{self.value_dim}"
        title = f"kda {self.dtype} {size}, {self.gate} {'gate' if self._is_raw else 'decay'}"
        return ", ".join([title, *itertools.compress(traits, traits.values())])

    @property
    def sequences(self) -> int:
        return len(self.packing) - 1 if self.packing else self.batch

    @property
    def options(self) -> dict[str, Any]:
        bound = LOWER_BOUND if self.gate == BOUNDED else None
        return {"normalize_qk": self._is_raw, "beta_sigmoid": self._is_raw, "lower_bound": bound}

    def inputs(self, draw: Draw) -> Inputs:
        rows = self.batch, self.tokens
        keys = *rows, self.key_heads or self.heads, self.key_dim
        # Keys that the op does not normalise must be short enough for the rule to be stable.
        spread = 1.0 if self._is_raw else self.key_dim**-0.5
        drawn = {
            "q": draw.normal(keys, self.dtype),
            "k": draw.normal(keys, self.dtype, spread),
            "v": draw.normal((*rows, self.heads, self.value_dim), self.dtype),
            "beta": draw.uniform((*rows, self.heads), self.dtype, *((-3, 3) if self._is_raw else (0, 1))),
            **self._gates(draw),
        }
        if self.repeated_keys:
            key = np.random.default_rng(0).choice([-spread, spread], keys[2:])
            drawn["k"] = draw.exactly(np.broadcast_to(key, keys), self.dtype)
            drawn["beta"] = draw.uniform((*rows, self.heads), self.dtype, 0.9, 1.0)
        if self.stateful:
            cells = (self.key_dim, self.value_dim)[:: -1 if self.values_first else 1]
            drawn["state"] = draw.normal((self.sequences, self.heads, *cells), F32, 0.2)
        if self.packing:
            drawn["cu_seqlens"] = draw.exactly(self.packing, I32)
        return drawn

    def case(self, method: str | None = None) -> Case:
        """On the kernel that `method` names, or on the one that the plan chooses."""

        def run(**arrays: Array) -> Outputs:
            views = {"state": arrays["state"].swapaxes(2, 3)} if self.values_first else {}
            with pinned(kda=method) if method else contextlib.nullcontext():
                o = kda(**arrays | views, **self.options)
            return {"o": o, "state": arrays["state"]} if self.stateful else {"o": o}

        name = f"{self.name}, {method}" if method else self.name
        rounds_once = (
            method == RECURRENT or self.dtype == F32 or (self.tokens <= FEW_TOKENS and method != CHUNKED)
        )
        return Case(name, self.inputs, run, None if rounds_once else CHUNKED_TOLERANCE, RMS_TOLERANCE)

    @property
    def _is_raw(self) -> bool:
        return self.gate in (BOUNDED, SOFTPLUS)

    def _gates(self, draw: Draw) -> Inputs:
        channels = (self.heads,) if self.head_gates else (self.heads, self.key_dim)
        shape = self.batch, self.tokens, *channels
        if self._is_raw:
            return {
                "g": draw.normal(shape, self.dtype),
                "A_log": draw.uniform((self.heads,), F32, -0.5, 1.5),
                "dt_bias": draw.uniform(channels, F32, -7.0, -2.0 if self.head_gates else 2.0),
            }
        if self.gate == GIVEN:
            return {"g": draw.uniform(shape, F32, -0.1, 0.0)}
        if self.gate == NO_DECAY:
            return {"g": draw.exactly(np.zeros(shape), F32)}
        # Slow decays, and among them some of every size up to 1e9, which would swallow the rest in a sum.
        rng = np.random.default_rng(0)
        exponents = np.where(rng.random(shape) < 0.05, rng.uniform(0, 9, shape), rng.uniform(-3, -1, shape))
        return {"g": draw.exactly(-(10**exponents), F32)}


def _cases() -> Iterator[Case]:
    narrow = Problem(2, 77, 3, key_dim=64, value_dim=64)
    gated_deltanet = Problem(2, 100, 4, SOFTPLUS, key_heads=2, head_gates=True, stateful=True)
    on_both = [
        Problem(2, 150, 2),
        Problem(1, 600, 1, stateful=True),
        Problem(3, 1, 2, stateful=True),
        Problem(1, 240, 2, packing=PACKING),
        Problem(1, 240, 2, packing=PACKING, stateful=True),
        Problem(2, 131, 2, SOFTPLUS, stateful=True),
        Problem(1, 65, 6, SOFTPLUS, key_heads=2),
        Problem(2, 130, 2, GIVEN, stateful=True),
        Problem(1, 200, 2, STEEP, stateful=True),
        Problem(1, 256, 2, NO_DECAY, repeated_keys=True, stateful=True),
        gated_deltanet,
        replace(gated_deltanet, batch=1, tokens=240, packing=PACKING),
        replace(gated_deltanet, gate=STEEP),
        replace(narrow, stateful=True),
        replace(narrow, gate=SOFTPLUS, value_dim=128, dtype=F16, stateful=True),
        replace(narrow, key_dim=128, stateful=True),
        replace(narrow, key_dim=128, stateful=True, values_first=True),
        replace(narrow, key_dim=96, value_dim=176, stateful=True),
        replace(narrow, key_dim=24, value_dim=16, stateful=True),
        Problem(1, 50, 2, key_dim=256, value_dim=80, stateful=True),
        replace(gated_deltanet, tokens=40, key_dim=168, value_dim=48),
        Problem(1, 240, 2, key_dim=64, value_dim=32, packing=SHORT_PACKING, stateful=True),
    ]
    yield from _segment_cases()
    yield from _short_cases()
    for problem, method in itertools.product(on_both, (CHUNKED, RECURRENT)):
        yield problem.case(method)
    yield Problem(70, 1, 3, stateful=True).case()
    yield Problem(9, 1, 2, key_dim=256, value_dim=132, stateful=True).case()
    yield Problem(9, 1, 2, key_dim=64, value_dim=64, stateful=True).case()
    yield Problem(9, 1, 2, key_dim=100, value_dim=70, stateful=True, values_first=True).case()
    yield Problem(2, 40, 2, SOFTPLUS, dtype=F32, stateful=True).case()
    yield Problem(2, 19, 3, GIVEN, key_dim=21, value_dim=37, dtype=F32, stateful=True).case()
    yield Problem(1, 19, 2, key_dim=256, value_dim=200, stateful=True).case(RECURRENT)


def _segment_cases() -> Iterator[Case]:
    uneven = Problem(1, 2020, 9, packing=UNEVEN_PACKING, key_dim=64, value_dim=64)
    problems = [
        uneven,
        replace(uneven, heads=5, key_dim=128, value_dim=128, stateful=True),
        replace(uneven, gate=SOFTPLUS, key_heads=3, head_gates=True, dtype=F16),
        replace(uneven, key_dim=21, value_dim=37, stateful=True, values_first=True),
        replace(uneven, heads=4, key_dim=168, value_dim=100),
        replace(uneven, heads=3, key_dim=100, value_dim=130, dtype=F32, stateful=True),
        Problem(2, 3000, 1, NO_DECAY, repeated_keys=True, stateful=True),
        Problem(1, 3000, 1, NO_DECAY, repeated_keys=True, dtype=F32, stateful=True),
        Problem(1, 3000, 1, STEEP, stateful=True),
    ]
    for problem in problems:
        yield problem.case()


def _short_cases() -> Iterator[Case]:
    problems = [
        Problem(5, 2, 3),
        Problem(3, 8, 2, STEEP),
        Problem(3, 7, 4, SOFTPLUS, key_heads=2, head_gates=True, key_dim=64, value_dim=64),
        Problem(3, 5, 3, key_dim=21, value_dim=37, dtype=F32),
        Problem(2, 3, 2, key_dim=256, value_dim=300, dtype=F16),
        Problem(1, 240, 2, key_dim=64, value_dim=32, packing=SHORT_PACKING),
    ]
    for problem in problems:
        yield problem.case()


def outer_heads(inputs: Inputs, outputs: Outputs) -> tuple[Inputs, Outputs]:
    """The first and the last head of each array."""
    axes = dict.fromkeys(["A_log", "dA_log", "dt_bias", "ddt_bias"], 0) | {"state": 1}
    outer = slice(None, None, inputs["v"].shape[2] - 1)

    def cut(arrays: dict[str, Array]) -> dict[str, Array]:
        return {
            name: array if name == "cu_seqlens" else array[(slice(None),) * axes.get(name, 2) + (outer,)]
            for name, array in arrays.items()
        }

    return cut(inputs), cut(outputs)


def benchmark(problem: Problem) -> Benchmark:
    tokens, cells = problem.batch * problem.tokens * problem.heads, problem.key_dim * problem.value_dim
    streamed = tokens * (3 * problem.key_dim + 2 * problem.value_dim + 1) * problem.dtype.itemsize
    kept = 2 * problem.sequences * problem.heads * cells * F32.itemsize if problem.stateful else 0
    return Benchmark(problem.case(), outer_heads, nbytes=streamed + kept, flops=6 * tokens * cells)


PREFILL = [
    Problem(1, 8192, 64),
    Problem(1, 8192, 64, SOFTPLUS),
    Problem(1, 8192, 16),
    Problem(1, 8192, 64, packing=range(0, 8193, 1024)),
]
DECODE = [Problem(batch, 1, 64, stateful=True) for batch in (1, 64)]

FAMILY = Family(
    "kda", [*_cases(), *delta_layers.cases()], [*map(benchmark, PREFILL + DECODE), *delta_layers.benchmarks()]
)
