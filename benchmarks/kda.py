"""cuspear's convolution and delta rule beside FLA (the package fla-core).

FLA compiles and tunes its kernels for minutes on first use; --warm does the compiling in parallel. The rows
of one sequence's decode replay a graph of 100 steps, and show the time of one.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from fla.modules.causal_conv1d import causal_conv1d, causal_conv1d_update
from fla.ops.kda import chunk_kda, fused_recurrent_kda
from fla.ops.kda.fused_recurrent import fused_recurrent_kda_fwd
from harness import Row, main
from torch import Tensor
from torch.nn import functional

import cuspear as cs
from cuspear.dtypes import BF16, Array
from cuspear.testing.case import ROUNDED_ONCE, Benchmark, Outputs
from cuspear.testing.families import conv, kda
from cuspear.testing.families.kda import Problem

GRAPH_STEPS = 100
IN_KERNEL = {"use_qk_l2norm_in_kernel": True, "use_gate_in_kernel": True, "use_beta_sigmoid_in_kernel": True}

Call = Callable[[], Sequence[Tensor]]


def in_graph(benchmark: Benchmark) -> Benchmark:
    """GRAPH_STEPS of a benchmark's steps, on the same token, as one replay."""

    def run(**inputs: Array) -> Outputs:
        for _ in range(GRAPH_STEPS):
            outputs = benchmark.case.run(**inputs)
        return outputs

    # After so many steps, the state is held to the output's tolerance.
    name, tolerance = f"{benchmark.case.name}, in a graph", ROUNDED_ONCE[BF16]
    return replace(
        benchmark,
        case=replace(benchmark.case, name=name, run=run, tolerance=tolerance),
        nbytes=GRAPH_STEPS * benchmark.nbytes,
        flops=GRAPH_STEPS * benchmark.flops,
        timed=lambda **inputs: cs.capture(run, **inputs),
    )


def peer_graph(step: Callable[[Tensor], Sequence[Tensor]], state: Tensor) -> Call:
    """The same for a peer, whose `step` takes a state and returns its outputs and then the next state."""
    step(state.clone())  # Triton compiles and tunes outside the capture.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = [state]
        for _ in range(GRAPH_STEPS):
            results = step(results[-1])

    def replay() -> Sequence[Tensor]:
        graph.replay()
        return results

    replay.keeps_alive = step, state  # A graph holds only their addresses.
    return replay


def convolved(z: Tensor, weight: Tensor) -> Tensor:
    """The outputs for all but the first W - 1 tokens of z."""
    tokens = z.shape[1] - weight.shape[1] + 1
    return functional.silu(sum(tap * z[:, j : j + tokens] for j, tap in enumerate(weight.T)))


def conv_prefill() -> Row:
    return Row(
        conv.PREFILL,
        {"causal_conv1d": lambda x, weight: lambda: causal_conv1d(x, weight, activation="silu")[0]},
        lambda x, weight: convolved(functional.pad(x, (0, 0, weight.shape[1] - 1, 0)), weight),
        least_of_copy=0.9,
    )


def conv_decode() -> Row:
    def three_launches(x: Tensor, weight: Tensor, state: Tensor) -> Call:
        def step(cache: Tensor) -> Sequence[Tensor]:
            planes = zip(x.chunk(3, dim=2), cache.chunk(3, dim=1), weight.chunk(3), strict=True)
            return [
                *(causal_conv1d_update(x, c, weight=w, activation="silu")[0] for x, c, w in planes),
                cache,
            ]

        # FLA keeps W inputs, the oldest of them unused, in the type of the data.
        replay = peer_graph(step, functional.pad(state, (1, 0)).to(x.dtype))

        def call() -> Sequence[Tensor]:
            *ys, cache = replay()
            return *ys, cache[..., 1:]

        return call

    def reference(x: Tensor, weight: Tensor, state: Tensor) -> Sequence[Tensor]:
        z = torch.cat([state.mT, x.expand(-1, GRAPH_STEPS, -1)], dim=1)[:, -weight.shape[1] :]
        return *convolved(z, weight).chunk(3, dim=2), z[:, 1:].mT

    peers = {"3 x causal_conv1d_update": three_launches}
    return Row(
        in_graph(conv.DECODE), peers, reference, least_ratio=2.0, updates_state=True, steps=GRAPH_STEPS
    )


def delta_rule(problem: Problem, repeats: int, **inputs: Tensor) -> Sequence[Tensor]:
    """The recurrence a token at a time, `repeats` times over. Packed sequences must be of one length."""
    assert len({end - start for start, end in pairwise(problem.packing)}) <= 1
    q, k, v, g, beta = (
        inputs[name].reshape(problem.sequences, -1, *inputs[name].shape[2:])
        for name in ("q", "k", "v", "g", "beta")
    )
    q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    z, a, bound = g + inputs["dt_bias"], inputs["A_log"].exp()[:, None], problem.options["lower_bound"]
    decay = (-a * functional.softplus(z) if bound is None else bound * (a * z).sigmoid()).exp()
    strength, o = beta.sigmoid()[..., None], torch.empty_like(v)

    state = inputs["state"].clone() if problem.stateful else k.new_zeros(*k[:, 0].shape, v.shape[-1])
    for t in list(range(v.shape[1])) * repeats:
        key = k[:, t, :, :, None]
        state *= decay[:, t, :, :, None]
        update = strength[:, t] * (v[:, t] - (key * state).sum(-2))
        state.addcmul_(key, update[:, :, None])
        o[:, t] = (q[:, t, :, :, None] * state).sum(-2)
    o = o.reshape(inputs["v"].shape) * problem.key_dim**-0.5
    return (o, state) if problem.stateful else (o,)


def fla_arguments(problem: Problem, dt_bias: Tensor, **inputs: Tensor) -> dict[str, Any]:
    return {
        **inputs,
        "dt_bias": dt_bias.flatten(),
        "lower_bound": problem.options["lower_bound"],
        **IN_KERNEL,
    }


def kda_prefill(problem: Problem, least_ratio: float) -> Row:
    def chunked(cu_seqlens: Tensor | None = None, **inputs: Tensor) -> Callable[[], Tensor]:
        # A bounded gate lets FLA take its faster path, and offsets on the host save it a synchronisation.
        arguments = fla_arguments(problem, **inputs) | {"safe_gate": problem.gate == kda.BOUNDED}
        if cu_seqlens is not None:
            arguments |= {"cu_seqlens": cu_seqlens.long(), "cu_seqlens_cpu": cu_seqlens.long().cpu()}
        return lambda: chunk_kda(**arguments)[0]

    return Row(kda.benchmark(problem), {"chunk_kda": chunked}, partial(delta_rule, problem, 1), least_ratio)


def kda_decode(problem: Problem) -> Row:
    """FLA's public function writes a new state and its inner one works in place; each has two layouts."""
    steps = GRAPH_STEPS if problem.batch == 1 else 1

    def recurrent(
        function: Callable[..., Sequence[Tensor]], v_first: bool, state: Tensor, **inputs: Tensor
    ) -> Call:
        arguments = fla_arguments(problem, **inputs) | {"output_final_state": True, "state_v_first": v_first}

        def step(state: Tensor) -> Sequence[Tensor]:
            return function(**arguments, initial_state=state)

        state = state.mT.contiguous() if v_first else state
        run = peer_graph(step, state) if steps > 1 else partial(step, state)

        def call() -> Sequence[Tensor]:
            o, final = run()
            return o, final.mT if v_first else final

        return call

    peers = {
        f"{name}, {'[V,K]' if v_first else '[K,V]'}": partial(recurrent, function, v_first)
        for name, function in [
            ("fused_recurrent_kda", fused_recurrent_kda),
            ("in place", fused_recurrent_kda_fwd),
        ]
        for v_first in (False, True)
    }
    benchmark = in_graph(kda.benchmark(problem)) if steps > 1 else kda.benchmark(problem)
    return Row(benchmark, peers, partial(delta_rule, problem, steps), 1.0, updates_state=True, steps=steps)


# The rows whose peers are quick to tune come first.
ROWS = [
    conv_prefill(),
    conv_decode(),
    *map(kda_decode, kda.DECODE),
    *map(kda_prefill, kda.PREFILL, (1.8, 1.5, 1.5, 2.2)),
]

if __name__ == "__main__":
    # Processes that share the card would mistime FLA's configurations, so they must not keep their choices.
    main(ROWS, __doc__, warming={"FLA_CACHE_RESULTS": "0"})
