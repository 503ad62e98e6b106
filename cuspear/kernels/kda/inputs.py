"""What every kernel of the delta rule is given, and the host's side of cuda_src/kda/activations.cuh."""

from dataclasses import dataclass
from typing import Any

from cuspear.dtypes import F32
from cuspear.runtime.tensor import Tensor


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

    @property
    def has_channel_gates(self) -> bool:
        return self.g.ndim == 4

    @property
    def gate_form(self) -> str:
        if self.A_log is None:
            return "kda::GivenGate"
        return "kda::SoftplusGate" if self.lower_bound is None else "kda::BoundedGate"

    def gate_options(self) -> dict[str, Any]:
        """The kernel options that describe g, beta and the struct Activations."""
        return {
            "GateForm": self.gate_form,
            "Gate": self.g.dtype,
            "Beta": self.beta.dtype,
            "ALog": F32 if self.A_log is None else self.A_log.dtype,
            "DtBias": F32 if self.dt_bias is None else self.dt_bias.dtype,
            "kChannelGates": self.has_channel_gates,
        }

    def activations(self) -> dict[str, Any]:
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
