"""The gradients of cuspear's delta rule beside those of FLA (the package fla-core), in time and in memory.

Only the backward pass is timed. Memory is the most that a forward and a backward pass hold beyond their
inputs, results included. FLA compiles and tunes its kernels for minutes on first use; --warm does the
compiling in parallel.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import cupy
import torch
from fla.ops.kda import chunk_kda
from harness import OURS, Row, main
from kda import fla_arguments
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import cuspear as cs
from cuspear.cli import output
from cuspear.testing.draws import TiledDraw
from cuspear.testing.families import kda_backward
from cuspear.testing.families.kda import BOUNDED, Problem

NAMES = ("q", "k", "v", "g", "beta", "A_log", "dt_bias")
PEER = "chunk_kda"
REFERENCE_CHUNK = 16  # Tokens.

ran: dict[Problem, None] = {}  # The problems for which FLA is tuned, in order.


def fla_backward(
    problem: Problem, dy: Tensor, cu_seqlens: Tensor | None = None, **inputs: Tensor
) -> Callable[[], Sequence[Tensor]]:
    ran[problem] = None
    leaves = {name: inputs[name].detach().requires_grad_() for name in NAMES}
    # A bounded gate lets FLA take its faster path, and offsets on the host save it a synchronisation.
    arguments = fla_arguments(problem, **leaves) | {"safe_gate": problem.gate == BOUNDED}
    if cu_seqlens is not None:
        arguments |= {"cu_seqlens": cu_seqlens.long(), "cu_seqlens_cpu": cu_seqlens.long().cpu()}
    o, _ = chunk_kda(**arguments)
    return lambda: torch.autograd.grad(o, list(leaves.values()), dy, retain_graph=True)


def chunk_step(state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Sequence[Tensor]:
    """The outputs and the next state of one chunk [sequences, H, tokens, ...], in the WY form."""
    sums = g.cumsum(-2)
    # Only the lower triangle is used, and the clamp keeps the rest finite without touching it.
    keys = k[..., None, :, :] * (sums[..., :, None, :] - sums[..., None, :, :]).clamp(max=1).exp()
    system, scores = ((x[..., :, None, :] * keys).sum(-1) for x in (k, q))
    residual = beta * (v - (k * sums.exp()) @ state)
    u = torch.linalg.solve_triangular(beta * system.tril(-1), residual, upper=False, unitriangular=True)
    o = (q * sums.exp()) @ state + scores.tril() @ u
    return o, sums[..., -1, :, None].exp() * state + keys[..., -1, :, :].mT @ u


def reference(problem: Problem, dy: Tensor, **inputs: Tensor) -> Sequence[Tensor]:
    """Autograd through the chunked form. Packed sequences must be of one length."""
    leaves = [inputs[name].detach().requires_grad_() for name in NAMES]
    q, k, v, g, beta, A_log, dt_bias = leaves
    q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    z, a, bound = g + dt_bias, A_log.exp()[:, None], problem.options["lower_bound"]
    g = -a * functional.softplus(z) if bound is None else bound * (a * z).sigmoid()

    def by_head(x: Tensor) -> Tensor:
        return x.reshape(problem.sequences, -1, *x.shape[2:]).transpose(1, 2)

    parts = (by_head(x).split(REFERENCE_CHUNK, dim=2) for x in (q, k, v, g, beta.sigmoid()[..., None]))
    state, outputs = v.new_zeros(problem.sequences, problem.heads, problem.key_dim, problem.value_dim), []
    for chunk in zip(*parts, strict=True):
        o, state = checkpoint(chunk_step, state, *chunk, use_reentrant=False)
        outputs.append(o)
    return torch.autograd.grad(torch.cat(outputs, dim=2) * problem.key_dim**-0.5, leaves, by_head(dy))


class PeakMemory(cupy.cuda.MemoryHook):
    """The most bytes that CuPy's pool has lent at once inside a `with` block."""

    def __init__(self) -> None:
        self.held = self.peak = 0

    def malloc_postprocess(self, mem_size: int, **_: Any) -> None:
        self.held += mem_size
        self.peak = max(self.peak, self.held)

    def free_postprocess(self, mem_size: int, **_: Any) -> None:
        self.held -= mem_size


def peak_bytes(problem: Problem, device: str) -> dict[str, int]:
    case = kda_backward.case(problem)
    inputs = case.inputs(TiledDraw(case.name, device))
    arrays = {name: array for name, array in inputs.items() if name != "dy"}
    with PeakMemory() as ours:
        _output, pullback = cs.kda_vjp(**arrays, **problem.options)
        pullback(inputs["dy"])
    tensors = {name: torch.from_dlpack(array) for name, array in inputs.items()}
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    fla_backward(problem, **tensors)()
    return {OURS: ours.peak, PEER: torch.cuda.max_memory_allocated(device) - before}


def compare_memory(device: str) -> dict[str, Any]:
    peaks = {kda_backward.case(problem).name: peak_bytes(problem, device) for problem in list(ran)}
    table = output.table(["work"], ["peer MB", "MB", "met"])
    for name, peak in peaks.items():
        met = "yes" if peak[OURS] <= peak[PEER] else "NO"
        table.add_row(name, f"{peak[PEER] / 1e6:.0f}", f"{peak[OURS] / 1e6:.0f}", met)
    output.show(table)
    return {"peak_bytes": peaks}


def row(problem: Problem, least_ratio: float | None) -> Row:
    peers = {PEER: partial(fla_backward, problem)}
    return Row(kda_backward.benchmark(problem), peers, partial(reference, problem), least_ratio)


ROWS = list(map(row, kda_backward.TRAINING, (1.5, 1.5, None, None)))

if __name__ == "__main__":
    # Processes that share the card would mistime FLA's configurations, so they must not keep their choices.
    main(ROWS, __doc__, compare_memory, warming={"FLA_CACHE_RESULTS": "0"})
