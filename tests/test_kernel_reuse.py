"""A kernel is shared by all the calls that it can serve, and by no others."""

import numpy as np
import pytest
from attention_helpers import assert_tokens, filled
from toolchain import ROOT

import cuspear as cs
from cuspear.dtypes import BF16, F16, F32
from cuspear.ops.dispatch import dry_run
from cuspear.runtime.target import HOPPER, PORTABLE, Target

MIXERS = {
    "Phalanx": lambda: cs.nn.Phalanx(128, device="cpu"),
    "Attention": lambda: cs.nn.Attention(128, 2, device="cpu"),
    "KDA": lambda: cs.nn.KDA(128, 2, device="cpu"),
    "GatedDeltaNet": lambda: cs.nn.GatedDeltaNet(128, 2, device="cpu"),
}
MOST_VARIANTS = 10  # Of one template: a few tiles, in each of the layouts that a layer's products have.


@pytest.mark.parametrize("backend", [HOPPER, PORTABLE])
@pytest.mark.parametrize("name", MIXERS)
def test_lengths_up_to_300_need_only_a_few_variants_of_each_kernel(name, backend):
    layer = MIXERS[name]()
    state, variants = layer.init_state(2, 300), {}
    with dry_run(Target(backend=backend)) as plans:
        for length in (*range(1, 18), *range(18, 301, 7)):
            x = np.empty((2, length, layer.dim), BF16)
            layer(x, state=state)
            layer.vjp(x)[1](x)
    for launch in (launch for plan in plans for launch in plan.launches):
        variants.setdefault(launch.unit.kernel.name, set()).add(launch.unit)
    assert variants
    assert {kernel: len(units) for kernel, units in variants.items() if len(units) > MOST_VARIANTS} == {}


def test_calls_that_differ_in_one_type_or_option_each_get_their_own_result(place):
    for dtype, is_causal in [
        (BF16, False),
        (BF16, True),
        (F16, True),
        (F16, False),
        (F32, False),
        (BF16, False),
    ]:
        zeros, v = (place.put(filled(values, dtype=dtype)) for values in ([0, 0], [1, 3]))
        assert_tokens(cs.flash_attention(zeros, zeros, v, is_causal=is_causal), [1 if is_causal else 2, 2])


def test_no_kernel_needs_a_header_of_the_cuda_toolkit():
    sources = ROOT / "cuda_src"
    lines = {line for path in sources.rglob("*.cuh") for line in path.read_text().splitlines()}
    included = {line.split()[1] for line in lines if line.startswith("#include")}
    assert included
    assert [name for name in included if not (sources / name.strip('"')).is_file()] == []
