"""The rungs from naive attention to flash attention on Hopper, as benchmarks of the same work."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from cuspear.dtypes import Array
from cuspear.ops.attention import flash_attention, naive_attention, tiled_attention
from cuspear.runtime import target as settings
from cuspear.runtime.target import HOPPER, PORTABLE, Target
from cuspear.testing.case import Benchmark, Outputs
from cuspear.testing.families.attention import Size, benchmark
from cuspear.testing.footprint import Footprint, footprint


@dataclass(frozen=True)
class Rung:
    name: str
    attention: Callable[..., Any]
    backend: str = PORTABLE

    def benchmark(self, size: Size, is_causal: bool) -> Benchmark:
        plain = benchmark(size, self.attention, is_causal=is_causal)

        def run(**inputs: Array) -> Outputs:
            with settings.backend(self.backend):
                return plain.case.run(**inputs)

        return replace(plain, case=replace(plain.case, name=self.name, run=run))

    def footprint(self, size: Size, is_causal: bool, card: Target) -> Footprint:
        return footprint(self.benchmark(size, is_causal).case, replace(card, backend=self.backend))


RUNGS = (
    Rung("naive", naive_attention),
    Rung("tiled", tiled_attention),
    Rung("tensor-core flash", flash_attention),
    Rung("Hopper flash", flash_attention, HOPPER),
)


def rungs_up_to(backend: str) -> Sequence[Rung]:
    return [rung for rung in RUNGS if rung.backend in (PORTABLE, backend)]
