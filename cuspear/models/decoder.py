"""The body of a language model: token ids in, normalised hidden vectors out. Tensors have Llama's names."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from cuspear.dtypes import Array
from cuspear.models.mixers import BUILT_IN, Mixer
from cuspear.nn import Embedding, GatedMLP, Layer, RMSNorm
from cuspear.nn.parameters import Pullback, Tensors, drawn, prefixed
from cuspear.ops import checks
from cuspear.ops.residual import add_and_norm, add_and_norm_vjp, last_tokens
from cuspear.runtime import memory
from cuspear.state import State


class TokenEmbedding(Embedding):
    """An embedding that starts as small as a projection does, so that it can be the output layer too."""

    def __init__(self, count: int, dim: int, **placement: Any) -> None:
        self.count, self.dim = count, dim
        self.weight = drawn((count, dim), dim, **placement)


class Block(Layer):
    """x += self_attn(input_layernorm(x));  x += mlp(post_attention_layernorm(x))

    `self_attn` is any mixer. The first sum is made by the second norm, and the second by the MLP's last
    product, so neither is a pass of its own, and a mixer needs to know nothing about them.
    """

    def __init__(self, dim: int, mixer: Mixer, mlp_dim: int, eps: float, **placement: Any) -> None:
        self.input_layernorm = RMSNorm(dim, eps=eps, **placement)
        self.self_attn = mixer.kind(dim, **placement, **mixer.options)
        self.post_attention_layernorm = RMSNorm(dim, eps=eps, **placement)
        self.mlp = GatedMLP(dim, mlp_dim, **placement)

    def __call__(self, x: Array, *, state: State | None = None, cu_seqlens: Array = None) -> Array:
        norm = self.post_attention_layernorm
        mixed = self.self_attn(self.input_layernorm(x), state=state, cu_seqlens=cu_seqlens)
        x, normed = add_and_norm(x, mixed, norm.weight, eps=norm.eps)
        return self.mlp(normed, residual=x)

    def check_state(self, state: State) -> None:
        """A built-in mixer is tried on none of the rows. Of any other, only the state's fields are known."""
        mixer, norm = self.self_attn, self.input_layernorm
        if type(mixer) in BUILT_IN.values():
            mixer(memory.empty((0, 1, norm.dim), norm.dtype, norm.device), state=state[:0])
        elif not any(vars(state).keys() == vars(own).keys() for own in _example_states(mixer)):
            raise TypeError(f"{type(mixer).__name__} makes no state like {state!r:.120}")

    def vjp(self, x: Array, *, cu_seqlens: Array = None) -> tuple[Array, Pullback]:
        norm = self.post_attention_layernorm
        normed, pull_first_norm = self.input_layernorm.vjp(x)
        mixed, pull_mixer = self.self_attn.vjp(normed, cu_seqlens=cu_seqlens)
        x, normed, pull_second_norm = add_and_norm_vjp(x, mixed, norm.weight, eps=norm.eps)
        y, pull_mlp = self.mlp.vjp(normed, residual=x)

        def pullback(dy: Array) -> tuple[Array, Tensors]:
            dnormed, mlp_grads = pull_mlp(dy)
            middle = pull_second_norm._fused(dnormed, addend=dy)
            dnormed, mixer_grads = pull_mixer(middle.x)
            dx, norm_grads = pull_first_norm(dnormed, addend=middle.x)
            return dx, {
                **prefixed("input_layernorm", norm_grads),
                **prefixed("self_attn", mixer_grads),
                "post_attention_layernorm.weight": middle.weight,
                **prefixed("mlp", mlp_grads),
            }

        return y, pullback


class Decoder(Layer):
    def __init__(
        self, vocab_size: int, dim: int, mixers: Sequence[Mixer], mlp_dim: int, eps: float, **placement: Any
    ) -> None:
        self.embed_tokens = TokenEmbedding(vocab_size, dim, **placement)
        self.layers = []
        for index, mixer in enumerate(mixers):
            with checks.blaming(f"layers[{index}]"):
                self.layers.append(Block(dim, mixer, mlp_dim, eps, **placement))
        self.norm = RMSNorm(dim, eps=eps, **placement)

    def __call__(
        self, ids: Array, *, state: State | None = None, cu_seqlens: Array = None, last_only: bool = False
    ) -> Array:
        x = self.embed_tokens(ids)
        for index, block in enumerate(self.layers):
            x = block(x, state=None if state is None else state.layers[index], cu_seqlens=cu_seqlens)
        return self.norm(last_tokens(x, cu_seqlens) if last_only else x)

    def check_state(self, state: State) -> None:
        layers, count = getattr(state, "layers", None), len(self.layers)
        if not isinstance(layers, list) or [isinstance(x, State) for x in layers] != [True] * count:
            raise TypeError(f"its layers must be {count} states, got {state!r:.120}")
        for index, (block, own) in enumerate(zip(self.layers, layers, strict=True)):
            with checks.blaming(f"layers[{index}]"):
                block.check_state(own)

    def vjp(self, ids: Array, *, cu_seqlens: Array = None) -> tuple[Array, Callable[[Array, Array], Tensors]]:
        """`pullback(dy, tied)` adds `tied`, unless it is None, to the embedding's gradient.

        It can be called only once: it lets go of each block's activations as soon as it has passed them.
        """
        x, pull_embedding = self.embed_tokens.vjp(ids)
        pull_blocks = []
        for block in self.layers:
            x, pull_block = block.vjp(x, cu_seqlens=cu_seqlens)
            pull_blocks.append(pull_block)
        y, pull_norm = self.norm.vjp(x)

        def pullback(dy: Array, tied: Array) -> Tensors:
            dx, norm_grads = pull_norm(dy)
            grads = prefixed("norm", norm_grads)
            for index in reversed(range(len(self.layers))):
                dx, block_grads = pull_blocks.pop()(dx)
                grads = prefixed(f"layers.{index}", block_grads) | grads
            return prefixed("embed_tokens", pull_embedding(dx, addend=tied)[1]) | grads

        return y, pullback


def _example_states(mixer: Any) -> Iterator[State]:
    """With a `max_length`, and without if the mixer can do without."""
    yield mixer.init_state(1, 1)
    with contextlib.suppress(TypeError, ValueError):
        yield mixer.init_state(1, None)
