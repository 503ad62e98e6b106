"""What every kernel of the delta rule is given, and the host's side of cuda_src/kda/inputs.cuh."""

import math
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from cuspear.dtypes import F32
from cuspear.kernels.copy import staged_input, staged_output
from cuspear.kernels.divisor import divisor
from cuspear.kernels.packing import check_counts, packing_fields
from cuspear.runtime.plan import Plan, ceil_div
from cuspear.runtime.tensor import VECTOR_BYTES, Tensor

CHUNK = 16  # Tokens.
STRIP = 16  # The value columns that a warp scans.
KEY_RUN, COLUMN_RUN = 8, 4  # The channels and the columns that a lane moves at once.
WORD_BYTES = 4
WARP = 32
MAX_KEY_DIM = 256  # Every key of a state's columns is held in registers.

Fields = dict[str, Any]


@dataclass(frozen=True)
class Inputs:
    """The arguments of one call, as the user gave them."""

    q: Tensor  # [B, T, Hk, K]
    k: Tensor
    v: Tensor  # [B, T, H, V]
    g: Tensor  # [B, T, H, K], or [B, T, H] for one gate a head.
    beta: Tensor  # [B, T, H]
    A_log: Tensor | None  # [H]
    dt_bias: Tensor | None  # [H, K] or [H]
    state: Tensor | None  # [sequences, H, K, V]
    cu_seqlens: Tensor | None
    scale: float
    normalize_qk: bool
    beta_sigmoid: bool
    lower_bound: float | None

    @classmethod
    def of(cls, *, q: Tensor, scale: float | None, **others: Any) -> "Inputs":
        if (key_dim := q.shape[-1]) > MAX_KEY_DIM:
            raise ValueError(
                f"kda: on a GPU, q and k can have up to {MAX_KEY_DIM} channels a head, got {key_dim}"
            )
        return cls(q=q, scale=key_dim**-0.5 if scale is None else float(scale), **others)

    @property
    def average_tokens(self) -> int:
        """Of a sequence, rounded up."""
        tokens = self.v.shape[1]
        return tokens if self.cu_seqlens is None else ceil_div(tokens, max(self.cu_seqlens.size - 1, 1))

    @property
    def has_channel_gates(self) -> bool:
        return self.g.ndim == 4

    @property
    def gate_form(self) -> str:
        if self.A_log is None:
            return "kda::GivenGate"
        return "kda::SoftplusGate" if self.lower_bound is None else "kda::BoundedGate"

    def aligned(self, plan: Plan) -> "Inputs":
        """With copies of those whose rows the chunked kernels cannot load in runs."""
        run = math.gcd(self.k.shape[-1], KEY_RUN)
        runs = {"q": run, "k": run, "v": COLUMN_RUN} | ({"g": run} if self.has_channel_gates else {})
        staged: Fields = {
            name: staged_input(plan, getattr(self, name), partial(_has_runs, run))
            for name, run in runs.items()
        }
        return replace(self, **staged)

    @staticmethod
    def output(plan: Plan, out: Tensor) -> AbstractContextManager[Tensor]:
        """Where kernels that store whole runs of columns can write `out`."""
        return staged_output(plan, out, lambda x: x.shape[-1] % COLUMN_RUN == 0 and _has_runs(COLUMN_RUN, x))

    def packing(self, plan: Plan, caller: str) -> Fields:
        """The struct Packing."""
        batch, tokens = self.v.shape[:2]
        packing = packing_fields(plan, self.cu_seqlens, batch, tokens)
        check_counts(caller, batch * tokens, packing["count"])
        return packing

    def options(self) -> Fields:
        """The kernel options that describe the struct Inputs."""
        return {
            "T": self.v.dtype,
            "kKeyDim": self.k.shape[-1],
            "GateForm": self.gate_form,
            "Gate": self.g.dtype,
            "Beta": self.beta.dtype,
            "ALog": F32 if self.A_log is None else self.A_log.dtype,
            "DtBias": F32 if self.dt_bias is None else self.dt_bias.dtype,
            "kChannelGates": self.has_channel_gates,
        }

    def fields(self) -> Fields:
        """The struct Inputs."""
        return {
            "q": self.q,
            "k": self.k,
            "g": self.g if self.has_channel_gates else self.g[..., None],
            "beta": self.beta,
            "activations": self.activations(),
            "group": divisor(max(self.v.shape[2] // self.k.shape[2], 1)),
        }

    def activations(self) -> Fields:
        """The struct Activations. A bias for each head gets a channel stride of 0."""
        dt_bias = Tensor.absent(2, F32) if self.dt_bias is None else self.dt_bias
        return {
            "A_log": Tensor.absent(1, F32) if self.A_log is None else self.A_log,
            "dt_bias": dt_bias if dt_bias.ndim == 2 else dt_bias[:, None],
            "scale": float(self.scale),
            "lower_bound": float(self.lower_bound or 0),
            "normalize_qk": int(self.normalize_qk),
            "beta_sigmoid": int(self.beta_sigmoid),
        }


def _has_runs(run: int, x: Tensor) -> bool:
    size = x.dtype.itemsize
    return x.has_runs() and x.vector_width() * size >= min(max(run * size, WORD_BYTES), VECTOR_BYTES)


def slot_count(inputs: Inputs, slot_tokens: int) -> int:
    """See Slot in cuda_src/kda/token_run.cuh. Tokens past the last packed sequence have slots too."""
    batch, tokens = inputs.v.shape[:2]
    if inputs.cu_seqlens is None:
        return batch * ceil_div(tokens, slot_tokens)
    return tokens // slot_tokens + inputs.cu_seqlens.size
