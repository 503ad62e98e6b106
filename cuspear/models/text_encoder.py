"""Sentence encoders of the BERT family."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from cuspear.arrays import Seed, asarray, zeros
from cuspear.dtypes import BF16, Array
from cuspear.models import bert_families
from cuspear.models.config import Config
from cuspear.models.model import Model
from cuspear.models.parts import check_heads, placed_indices, stacked_linears
from cuspear.models.sentences import Pooling, Tokenizer, checked_texts
from cuspear.nn.layer import Layer
from cuspear.nn.linear import Linear
from cuspear.nn.loading import renamed
from cuspear.nn.norm import LayerNorm
from cuspear.nn.parameters import checked_placement, drawn
from cuspear.ops import checks
from cuspear.ops.attention import flash_attention
from cuspear.ops.dispatch import copy
from cuspear.ops.linear import ACTIVATIONS, linear
from cuspear.ops.norm import rms_norm
from cuspear.ops.text import Packing, embed_tokens, pack_tokens, pool, relative_attention, take_rows
from cuspear.runtime import memory
from cuspear.runtime.devices import CPU

TOKENS_PER_PASS = 1 << 16  # Bounds the memory of `embed`.
SMALLEST_NORM = 1e-12  # So that a vector of zeros stays one.

Attend = Callable[[Array], Array]  # From qkv [N, 3, H, D] to the mixed heads.


class AddAndNorm(Layer):
    def __init__(self, in_features: int, dim: int, eps: float, **placement: Any) -> None:
        self.dense = Linear(in_features, dim, **placement)
        self.LayerNorm = LayerNorm(dim, eps=eps, **placement)

    def __call__(self, x: Array, residual: Array) -> Array:
        return self.LayerNorm(self.dense(x, residual=residual))


class BertAttention(Layer):
    def __init__(self, dim: int, heads: int, eps: float, **placement: Any) -> None:
        self.heads = heads
        self.weight, self.bias = stacked_linears(
            ["self.query", "self.key", "self.value"], dim, dim, **placement
        )
        self.output = AddAndNorm(dim, dim, eps, **placement)

    def __call__(self, x: Array, attend: Attend) -> Array:
        tokens, dim = x.shape
        qkv = linear(x, self.weight.array, self.bias and self.bias.array)
        mixed = attend(qkv.reshape(tokens, 3, self.heads, dim // self.heads))
        return self.output(mixed.reshape(x.shape), residual=x)


class BertBlock(Layer):
    def __init__(
        self, dim: int, heads: int, mlp_dim: int, activation: str, eps: float, **placement: Any
    ) -> None:
        self.activation = activation
        self.attention = BertAttention(dim, heads, eps, **placement)
        self.intermediate = {"dense": Linear(dim, mlp_dim, **placement)}
        self.output = AddAndNorm(mlp_dim, dim, eps, **placement)

    def __call__(self, x: Array, attend: Attend) -> Array:
        x, up = self.attention(x, attend), self.intermediate["dense"]
        return self.output(linear(x, up.weight, up.bias, activation=self.activation), residual=x)


class TextEncoder(Model):
    """BERT, RoBERTa, XLM-R, DistilBERT or MPNet, under BERT's tensor names. The defaults are MiniLM-L6's.

    Every token has type 0. With `padding_id`, positions are counted as in RoBERTa: from that id on, over the
    other tokens. `relative_bias` adds MPNet's bias to the attention scores.
    """

    def __init__(
        self,
        vocab_size: int = 30522,
        dim: int = 384,
        depth: int = 6,
        heads: int = 12,
        *,
        mlp_dim: int | None = None,
        activation: str = "gelu",
        positions: int = 512,
        token_types: int = 2,
        padding_id: int | None = None,
        relative_bias: bool = False,
        eps: float = 1e-12,
        dtype: Any = BF16,
        device: str | None = None,
        rng: Seed = None,
    ) -> None:
        with checks.blaming("TextEncoder"):
            self.vocab_size, self.dim = checks.count("vocab_size", vocab_size), checks.count("dim", dim)
            self.depth, self.heads = checks.count("depth", depth), checks.count("heads", heads)
            self.mlp_dim = checks.count("mlp_dim", 4 * dim if mlp_dim is None else mlp_dim)
            self.padding_id = (
                None if padding_id is None else checks.count("padding_id", padding_id, minimum=0)
            )
            unused = 0 if padding_id is None else padding_id + 1
            self.max_tokens = checks.count("positions", positions, minimum=unused + 1) - unused
            checks.count("token_types", token_types, minimum=0)
            checks.choice("activation", activation, ACTIVATIONS)
            check_heads(dim, heads)
            placement = checked_placement(dtype, device, rng)

        tables = {"word": vocab_size, "position": positions, "token_type": token_types}
        self.embeddings: dict[str, Any] = {
            f"{name}_embeddings.weight": drawn((rows, dim), dim, **placement)
            for name, rows in tables.items()
            if rows
        }
        self.embeddings["LayerNorm"] = LayerNorm(dim, eps=eps, **placement)
        self.encoder: dict[str, Any] = {
            "layer": [BertBlock(dim, heads, self.mlp_dim, activation, eps, **placement) for _ in range(depth)]
        }
        if relative_bias:
            shape = bert_families.RELATIVE_BUCKETS, heads
            self.encoder["relative_attention_bias.weight"] = drawn(shape, 1, **placement)
            self._buckets = asarray(bert_families.relative_buckets(), device=placement["device"])
        # An RMS norm with this weight gives length 1.
        unit = np.full(dim, dim**-0.5, np.float32)
        self._unit_weight = asarray(unit, device=placement["device"])

    def __call__(self, input_ids: Any, attention_mask: Any = None) -> Array:
        """The last hidden states [B, T, dim] of `input_ids` [B, T]; zeros where `attention_mask` is 0.

        Padding may lie anywhere. It costs nothing if the mask is on the host. A mask on the device is never
        waited for, so then only attention skips the padding.
        """
        x, packing = self._encode(input_ids, attention_mask)
        return take_rows(x, packing.rows.reshape(-1)).reshape(*packing.rows.shape, self.dim)

    def preprocess(self, texts: str | Sequence[str]) -> tuple[Array, Array]:
        """One text or several as `(input_ids, attention_mask)` on the host, cut to the checkpoint's limit."""
        with checks.blaming("TextEncoder.preprocess"):
            return self._tokenizer(checked_texts(texts))

    def embed(self, texts: str | Sequence[str]) -> Array:
        """A float32 row for each text, on the model's device, pooled as the checkpoint says."""
        with checks.blaming("TextEncoder.embed"):
            texts, tokenizer = checked_texts(texts), self._tokenizer
            if not self._pooling.includes_prompt and tokenizer.prompt:
                raise ValueError("a default prompt with include_prompt = False is not supported")
        vectors = zeros((len(texts), self.dim), dtype=np.float32, device=self.device)
        step = max(TOKENS_PER_PASS // tokenizer.max_length, 1)
        for start in range(0, len(texts), step):
            part = slice(start, start + step)
            copy(self.embed_ids(*tokenizer(texts[part])), out=vectors[part])
        return vectors

    def embed_ids(self, input_ids: Any, attention_mask: Any = None) -> Array:
        """`embed` for texts that are already tokens. It takes the arguments of a call."""
        with checks.blaming("TextEncoder.embed_ids"):
            pooling = self._pooling
        x, packing = self._encode(input_ids, attention_mask)
        pooled = pool(x, packing.cu_seqlens, mode=pooling.mode)
        if not pooling.normalizes:
            return pooled
        return rms_norm(pooled, self._unit_weight, eps=SMALLEST_NORM**2 / self.dim)

    def _encode(self, input_ids: Any, attention_mask: Any) -> tuple[Array, Packing]:
        """The packed hidden states."""
        with checks.blaming("TextEncoder"):
            ids = self._tokens("input_ids", input_ids)
            checks.indices("input_ids", ids, ["B", "T"])
            checks.count("the batch of input_ids", len(ids))
            mask = np.ones(ids.shape, bool) if attention_mask is None else attention_mask
            packing = self._packing(self._tokens("attention_mask", mask), ids.shape)

        tables, norm = self.embeddings, self.embeddings["LayerNorm"]
        types = tables.get("token_type_embeddings.weight")
        x = embed_tokens(
            ids,
            packing.sources,
            tables["word_embeddings.weight"],
            tables["position_embeddings.weight"],
            None if types is None else types[0],
            norm.weight,
            norm.bias,
            eps=norm.eps,
            padding_id=self.padding_id,
        )
        attend = partial(_plain_attention, cu_seqlens=packing.cu_seqlens)
        if (biases := self.encoder.get("relative_attention_bias.weight")) is not None:
            table = take_rows(biases, self._buckets)
            attend = partial(
                relative_attention, table=table, places=packing.sources, cu_seqlens=packing.cu_seqlens
            )
        for block in self.encoder["layer"]:
            x = block(x, attend)
        return x, packing

    def _tokens(self, name: str, value: Any) -> Array:
        """On the host, or else on the model's device."""
        array = memory.adopt_indices(value, name)
        return array if memory.device_of(array) == CPU else asarray(array, device=self.device)

    def _packing(self, mask: Array, shape: tuple[int, ...]) -> Packing:
        checks.array("attention_mask", mask, shape, [mask.dtype])
        rows, sources, cu_seqlens = packing = pack_tokens(mask)
        if memory.is_on_gpu(mask):
            return packing
        if (strange := mask[(mask != 0) & (mask != 1)]).size:
            raise ValueError(f"attention_mask must hold 1 for a token and 0 for padding, got {strange[0]}")
        used = sources[: cu_seqlens[-1]], cu_seqlens
        return Packing(rows, *(placed_indices(x, self.device, "attention_mask") for x in used))

    @cached_property
    def _pooling(self) -> Pooling:
        return Pooling.of(self._checkpoint)

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        if self._checkpoint is None:
            raise ValueError("only a model that came from from_pretrained has a tokenizer")
        return Tokenizer(self._checkpoint, self.max_tokens, self.padding_id or 0)

    @classmethod
    def _arguments(cls, config: Config) -> dict[str, Any]:
        return bert_families.encoder_arguments(config)

    def _stored_names(self, name: str) -> list[str]:
        return bert_families.stored_names(name)

    def _respelled(self, tensors: Mapping[str, Array], prefix: str) -> Mapping[str, Array]:
        ours = {prefix + own: prefix + name for name in self.state_dict() for own in self._stored_names(name)}
        return renamed(tensors, ours)


def _plain_attention(qkv: Array, cu_seqlens: Array) -> Array:
    q, k, v = qkv[None].transpose(2, 0, 1, 3, 4)
    return flash_attention(q, k, v, layout="bthd", cu_seqlens=cu_seqlens)
