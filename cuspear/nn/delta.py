"""The sequence mixers built on the delta rule: Kimi Delta Attention and Gated DeltaNet."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from cuspear.arrays import Seed, asarray
from cuspear.delta_layout import Layout
from cuspear.dtypes import BF16, Array, DType, compute_type
from cuspear.nn.inputs import checked_sequences
from cuspear.nn.layer import Layer
from cuspear.nn.linear import Linear
from cuspear.nn.norm import RMSNorm
from cuspear.nn.parameters import (
    Packed,
    Pullback,
    Tensors,
    checked_placement,
    drawn,
    prefixed,
    stacked_rows,
    uniform,
)
from cuspear.ops import checks
from cuspear.ops.checks import Result
from cuspear.ops.conv import check_width
from cuspear.ops.delta_layer import GATED_DELTANET_MIX, KDA_MIX
from cuspear.ops.delta_layer_vjp import mix_vjp
from cuspear.ops.gradient import gradient_of
from cuspear.ops.kda import check_lower_bound
from cuspear.ops.linear import linear, linear_vjp
from cuspear.ops.norm import check_eps
from cuspear.runtime import memory
from cuspear.state import State


class _DeltaMixer(Layer):
    """What the two layers share: one packed projection in, the convolution, the decay, and the state."""

    float32_parameters: ClassVar[tuple[str, ...]] = ("conv_weight", "A_log", "dt_bias")

    def __init__(self, dim: int, layout: Layout, conv_width: int) -> None:
        self.dim, self.heads, self.head_dim = checks.count("dim", dim), layout.heads, layout.dim
        self.conv_width = checks.count("conv_width", conv_width)
        check_width("conv_width", self.conv_width)
        self._layout = layout

    def init_state(self, batch: int, max_length: int | None = None) -> State:
        """The state of `batch` sequences that have not started. Its size does not depend on `max_length`.

        `conv` [batch, channels, conv_width - 1] holds the convolution's last inputs, and `recurrent`
        [batch, heads, head_dim, head_dim] the delta rule's state, keys first.
        """
        with checks.blaming(f"{type(self).__name__}.init_state"):
            batch = checks.count("batch", batch, minimum=0)
        dtype, device = self.A_log.dtype, memory.device_of(self.A_log)
        return State(
            conv=memory.zeros((batch, self._layout.conv_channels, self.conv_width - 1), dtype, device),
            recurrent=memory.zeros((batch, self.heads, self.head_dim, self.head_dim), dtype, device),
        )

    def _draw_parameters(
        self,
        projections: dict[str, int],
        convolutions: dict[str, int],
        decays: int,
        *,
        dtype: DType,
        device: str,
        rng: "np.random.Generator",
    ) -> None:
        """The dicts give the rows of each named part. Decays start as in Mamba 2."""
        layout, wide = self._layout, compute_type(dtype)
        weight = uniform((layout.total, self.dim), self.dim, rng)
        weight[layout.scalar_columns.stop :] = 0
        self.weight = Packed(asarray(weight, dtype=dtype, device=device), stacked_rows(projections))
        taps = drawn(
            (layout.conv_channels, 1, self.conv_width), self.conv_width, dtype=wide, device=device, rng=rng
        )
        self.conv_weight = Packed(taps, stacked_rows(convolutions))
        self.A_log = asarray(np.log(rng.uniform(1, 16, self.heads)), dtype=wide, device=device)
        step = np.exp(rng.uniform(np.log(1e-3), np.log(1e-1), decays))
        self.dt_bias = asarray(np.log(np.expm1(step)), dtype=wide, device=device)  # softplus(dt_bias) = step

    def _mix_arrays(
        self, x: Array, gate_weight: Array, norm: RMSNorm, state: State | None, cu_seqlens: Array
    ) -> dict[str, Array]:
        """Project x, and name everything that the layer's op takes."""
        name, weight = type(self).__name__, self.weight.array
        x = checked_sequences(name, x, weight)
        try:
            conv_state, recurrent = (None, None) if state is None else (state.conv, state.recurrent)
        except AttributeError:
            got = repr(state) if isinstance(state, State) else type(state).__name__
            raise TypeError(f"{name}: state must come from {name}.init_state, got {got}") from None
        return {
            "projected": linear(x, weight),
            "conv_weight": self.conv_weight.array,
            "gate_weight": gate_weight,
            "A_log": self.A_log,
            "dt_bias": self.dt_bias,
            "norm_weight": norm.weight,
            "conv_state": conv_state,
            "state": recurrent,
            "cu_seqlens": cu_seqlens,
        }

    def _vjp(
        self,
        x: Array,
        cu_seqlens: Array,
        norm: str,
        out: str,
        gates: Packed | None,
        lower_bound: float | None,
    ) -> tuple[Array, Pullback]:
        """`norm` and `out` name the sublayers."""
        name, weight = type(self).__name__, self.weight.array
        projected, pull_projection = linear_vjp(checked_sequences(name, x, weight), weight)
        z, pull_mix = mix_vjp(
            projected,
            self.conv_weight.array,
            gates and gates.array,
            self.A_log,
            self.dt_bias,
            getattr(self, norm).weight,
            cu_seqlens,
            self._layout,
            lower_bound,
            getattr(self, norm).eps,
        )
        y, pull_out = getattr(self, out).vjp(z)
        like_y = Result(y.shape, y.dtype)

        def pullback(dy: Array) -> tuple[Array, Tensors]:
            dz, out_grads = pull_out(gradient_of(like_y, f"{name}: dy", dy))
            dmix = pull_mix(dz)
            d = pull_projection(dmix.projected)
            grads = self.weight.split(d.weight) | self.conv_weight.split(dmix.conv_weight)
            grads |= {"A_log": dmix.A_log, "dt_bias": dmix.dt_bias}
            grads |= zip(gates.rows if gates else (), dmix.gate_weights, strict=True)
            return d.x, grads | {f"{norm}.weight": dmix.norm_weight} | prefixed(out, out_grads)

        return y, pullback


class KDA(_DeltaMixer):
    """Kimi Delta Attention, a sequence mixer for x [B,T,dim]:

        q, k, v = conv_silu(q_proj(x)), conv_silu(k_proj(x)), conv_silu(v_proj(x))
        o = kda(q, k, v, f_b_proj(f_a_proj(x)), b_proj(x))
        out = o_proj(o_norm(o) * sigmoid(g_b_proj(g_a_proj(x))))

    The gate is Kimi Linear's softplus, or with `lower_bound` the bounded one of GLM-5 (there, -5).
    """

    def __init__(
        self,
        dim: int,
        heads: int,
        *,
        head_dim: int = 128,
        conv_width: int = 4,
        lower_bound: float | None = None,
        eps: float = 1e-5,
        dtype: Any = BF16,
        device: str | None = None,
        rng: Seed = None,
    ) -> None:
        with checks.blaming("KDA"):
            heads, head_dim = checks.count("heads", heads), checks.count("head_dim", head_dim)
            super().__init__(dim, Layout(heads, heads, head_dim, low_rank_gates=True), conv_width)
            check_lower_bound(lower_bound)
            eps, placement = check_eps(eps), checked_placement(dtype, device, rng)
        channels = heads * head_dim
        self.lower_bound = None if lower_bound is None else float(lower_bound)

        rows = {"q": channels, "k": channels, "v": channels, "f_a": head_dim, "g_a": head_dim, "b": heads}
        projections = {f"{name}_proj.weight": count for name, count in rows.items()}
        convolutions = {f"{name}_conv1d.weight": channels for name in "qkv"}
        self._draw_parameters(projections, convolutions, channels, **placement)
        if lower_bound is not None:
            # This gate multiplies its argument by exp(A_log), and would start with no decay at all.
            self.A_log = memory.zeros((heads,), self.A_log.dtype, placement["device"])
        self.gate_weight = Packed(
            drawn((2 * channels, head_dim), head_dim, **placement),
            stacked_rows({"f_b_proj.weight": channels, "g_b_proj.weight": channels}),
        )
        self.o_norm = RMSNorm(head_dim, eps=eps, **placement)
        self.o_proj = Linear(channels, self.dim, bias=False, **placement)

    def __call__(self, x: Array, *, state: State | None = None, cu_seqlens: Array = None) -> Array:
        """`state`, from `init_state`, is updated in place. `cu_seqlens` packs sequences in a batch of 1."""
        arrays = self._mix_arrays(x, self.gate_weight.array, self.o_norm, state, cu_seqlens)
        return self.o_proj(
            KDA_MIX(arrays, layout=self._layout, lower_bound=self.lower_bound, eps=self.o_norm.eps)
        )

    def vjp(self, x: Array, *, cu_seqlens: Array = None) -> tuple[Array, Pullback]:
        """The result, and a pullback from its gradient to `(dx, grads)`, keyed like `state_dict()`."""
        return self._vjp(x, cu_seqlens, "o_norm", "o_proj", self.gate_weight, self.lower_bound)

    def _respelled(self, tensors: Mapping[str, Array], prefix: str) -> Mapping[str, Array]:
        """A live transformers model has one `conv1d` and a `forget_gate`; Kimi's A_log is [1,1,H,1]."""
        respelled = dict(tensors)
        for name in ("f_a_proj.weight", "f_b_proj.weight", "A_log", "dt_bias"):
            if (other := f"{prefix}forget_gate.{name}") in respelled:
                _substitute(respelled, other, {prefix + name: respelled[other]})
        if (other := f"{prefix}conv1d.weight") in respelled:
            stacked = memory.adopt(respelled[other], other)
            checks.array(other, stacked, self.conv_weight.array.shape)
            parts = self.conv_weight.split(stacked)
            _substitute(respelled, other, {prefix + name: part for name, part in parts.items()})
        if (name := f"{prefix}A_log") in respelled:
            A_log = memory.adopt(respelled[name], name)
            respelled[name] = A_log[0, 0, :, 0] if A_log.shape == (1, 1, self.heads, 1) else A_log
        return respelled


class GatedDeltaNet(_DeltaMixer):
    """The Gated DeltaNet of Qwen3-Next, a sequence mixer for x [B,T,dim]:

        q, k, v, gate = in_proj_qkvz(x);    beta, g = in_proj_ba(x)
        o = kda(conv_silu(q), conv_silu(k), conv_silu(v), g, beta)
        out = out_proj(norm(o) * silu(gate))

    Each head has one softplus gate, and neighbouring heads share their q and k in `key_heads` groups.
    """

    def __init__(
        self,
        dim: int,
        heads: int,
        *,
        key_heads: int | None = None,
        head_dim: int = 128,
        conv_width: int = 4,
        eps: float = 1e-6,
        dtype: Any = BF16,
        device: str | None = None,
        rng: Seed = None,
    ) -> None:
        with checks.blaming("GatedDeltaNet"):
            heads, head_dim = checks.count("heads", heads), checks.count("head_dim", head_dim)
            key_heads = heads if key_heads is None else checks.count("key_heads", key_heads)
            if heads % key_heads:
                raise ValueError(f"key_heads must divide the {heads} heads, got {key_heads}")
            layout = Layout(heads, key_heads, head_dim, low_rank_gates=False)
            super().__init__(dim, layout, conv_width)
            eps, placement = check_eps(eps), checked_placement(dtype, device, rng)
        self.key_heads = key_heads

        projections = {"in_proj_qkvz.weight": layout.scalar_columns.start, "in_proj_ba.weight": 2 * heads}
        self._draw_parameters(projections, {"conv1d.weight": layout.conv_channels}, heads, **placement)
        self.norm = RMSNorm(head_dim, eps=eps, **placement)
        self.out_proj = Linear(heads * head_dim, self.dim, bias=False, **placement)

    def __call__(self, x: Array, *, state: State | None = None, cu_seqlens: Array = None) -> Array:
        """`state`, from `init_state`, is updated in place. `cu_seqlens` packs sequences in a batch of 1."""
        arrays = self._mix_arrays(x, None, self.norm, state, cu_seqlens)
        return self.out_proj(
            GATED_DELTANET_MIX(arrays, layout=self._layout, lower_bound=None, eps=self.norm.eps)
        )

    def vjp(self, x: Array, *, cu_seqlens: Array = None) -> tuple[Array, Pullback]:
        """The result, and a pullback from its gradient to `(dx, grads)`, keyed like `state_dict()`."""
        return self._vjp(x, cu_seqlens, "norm", "out_proj", None, None)


def _substitute(tensors: Tensors, name: str, replacements: Tensors) -> None:
    if repeated := sorted(replacements.keys() & tensors.keys()):
        raise ValueError(f"{name} and {repeated[0]} are two spellings of one tensor; give only one")
    del tensors[name]
    tensors.update(replacements)
