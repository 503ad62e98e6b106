"""The vision tower of GLM-OCR and GLM-5."""

import itertools
import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from cuspear.arrays import Seed, asarray
from cuspear.dtypes import BF16, F32, Array
from cuspear.models.config import Config
from cuspear.models.glm_patches import Patching, patch_positions
from cuspear.models.images import ImageLike, load_images
from cuspear.models.model import Model
from cuspear.models.parts import placed_indices, stacked_linears
from cuspear.nn.layer import Layer
from cuspear.nn.linear import Linear
from cuspear.nn.norm import LayerNorm, RMSNorm
from cuspear.nn.parameters import Packed, Tensors, checked_placement, drawn
from cuspear.ops import checks
from cuspear.ops.attention import flash_attention
from cuspear.ops.dispatch import copy
from cuspear.ops.linear import linear
from cuspear.ops.norm import layer_norm_gelu
from cuspear.ops.rope import checked_theta
from cuspear.ops.tower import check_head_dim, limited_swiglu, norm_and_turn
from cuspear.runtime import graphs, memory

CHANNELS = 3


class SwiGlu(Layer):
    """down_proj(silu(gate_proj(x)) * up_proj(x)) + residual. With `limit`, gate and up are clamped first."""

    def __init__(self, dim: int, hidden: int, limit: float | None, bias: bool, **placement: Any) -> None:
        self.limit = limit
        self.weight, self.bias = stacked_linears(
            ["gate_proj", "up_proj"], dim, hidden, bias=bias, **placement
        )
        self.down_proj = Linear(hidden, dim, bias=bias, **placement)

    def __call__(self, x: Array, residual: Array = None) -> Array:
        weight, bias = self.weight.array, self.bias and self.bias.array
        if self.limit is None:
            hidden = linear(x, weight, bias, activation="silu", gated=True)
        else:
            hidden = limited_swiglu(linear(x, weight, bias), limit=self.limit)
        return self.down_proj(hidden, residual=residual)


class Merger(SwiGlu):
    def __init__(self, dim: int, hidden: int, limit: float | None, **placement: Any) -> None:
        self.proj = Linear(dim, dim, bias=False, **placement)
        self.post_projection_norm = LayerNorm(dim, **placement)
        super().__init__(dim, hidden, limit, bias=False, **placement)

    def __call__(self, x: Array, residual: Array = None) -> Array:
        norm = self.post_projection_norm
        return super().__call__(layer_norm_gelu(self.proj(x), norm.weight, norm.bias, eps=norm.eps), residual)


class PatchAttention(Layer):
    def __init__(self, dim: int, heads: int, eps: float, theta: float, bias: bool, **placement: Any) -> None:
        self.heads, self.rope_theta = heads, theta
        self.qkv = Linear(dim, 3 * dim, bias=bias, **placement)
        self.q_norm = RMSNorm(dim // heads, eps=eps, **placement)
        self.k_norm = RMSNorm(dim // heads, eps=eps, **placement)
        self.proj = Linear(dim, dim, bias=bias, **placement)

    def __call__(self, x: Array, residual: Array, positions: Array, batch: int, cu_seqlens: Array) -> Array:
        qkv = self.qkv(x).reshape(len(x), 3, self.heads, -1)
        weights = self.q_norm.weight, self.k_norm.weight
        norm_and_turn(qkv, *weights, positions, eps=self.q_norm.eps, theta=self.rope_theta)
        q, k, v = qkv.reshape(batch, -1, *qkv.shape[1:]).transpose(2, 0, 1, 3, 4)
        mixed = flash_attention(q, k, v, layout="bthd", cu_seqlens=cu_seqlens)
        return self.proj(mixed.reshape(x.shape), residual=residual)


class TowerBlock(Layer):
    def __init__(
        self, dim: int, eps: float, attention: PatchAttention, mlp: SwiGlu, **placement: Any
    ) -> None:
        self.norm1, self.attn = RMSNorm(dim, eps=eps, **placement), attention
        self.norm2, self.mlp = RMSNorm(dim, eps=eps, **placement), mlp

    def __call__(self, x: Array, positions: Array, batch: int, cu_seqlens: Array) -> Array:
        x = self.attn(self.norm1(x), x, positions, batch, cu_seqlens)
        return self.mlp(self.norm2(x), residual=x)


class _ChannelsLast(Packed):
    """A convolution's weight that is stored as [out, y, x, in] and published as [out, in, y, x]."""

    def split(self, stacked: Array) -> Tensors:
        return super().split(stacked.transpose(0, 3, 1, 2))


class Downsample(Layer):
    """A convolution over each cell of patches. Those are neighbouring rows of x, so it is one product."""

    def __init__(self, dim: int, out_dim: int, merge: int, **placement: Any) -> None:
        fan_in = merge * merge * dim
        weight = drawn((out_dim, merge, merge, dim), fan_in, **placement)
        self.weight = _ChannelsLast(weight, {"weight": slice(None)})
        self.bias = drawn((out_dim,), fan_in, **placement)

    def __call__(self, x: Array) -> Array:
        weight = self.weight.array.reshape(len(self.bias), -1)
        return linear(x.reshape(-1, weight.shape[1]), weight, self.bias)


class GlmVisionTower(Model):
    """The patches of any number of images and videos to one token for each cell of merge x merge patches.

    The defaults are GLM-OCR's. `swiglu_limit` makes it GLM-5's tower, which also pads images and does not
    stretch them.
    """

    prefixes = ("model.visual.", "visual.", "")

    def __init__(
        self,
        dim: int = 1024,
        depth: int = 24,
        heads: int = 16,
        *,
        mlp_dim: int = 4096,
        out_dim: int = 1536,
        merger_dim: int | None = None,
        patch_size: int = 14,
        temporal_patch_size: int = 2,
        merge: int = 2,
        eps: float = 1e-5,
        rope_theta: float = 10000.0,
        bias: bool = True,
        swiglu_limit: float | None = None,
        dtype: Any = BF16,
        device: str | None = None,
        rng: Seed = None,
    ) -> None:
        with checks.blaming("GlmVisionTower"):
            self.dim, self.heads = checks.count("dim", dim), checks.count("heads", heads)
            self.depth, self.mlp_dim = checks.count("depth", depth), checks.count("mlp_dim", mlp_dim)
            self.out_dim, self.merge = checks.count("out_dim", out_dim), checks.count("merge", merge)
            self.merger_dim = checks.count("merger_dim", 3 * out_dim if merger_dim is None else merger_dim)
            self.patch_size = checks.count("patch_size", patch_size)
            self.temporal_patch_size = checks.count("temporal_patch_size", temporal_patch_size)
            self.swiglu_limit = None if swiglu_limit is None else checks.scalar("swiglu_limit", swiglu_limit)
            if dim % heads:
                raise ValueError(f"heads must divide the width, {dim}, got {heads}")
            check_head_dim(dim // heads)
            theta = checked_theta("rope_theta", rope_theta)
            placement = checked_placement(dtype, device, rng)

        patch = CHANNELS, temporal_patch_size, patch_size, patch_size
        self.patch_dim = math.prod(patch)
        self.patch_embed = {
            "proj.weight": drawn((dim, *patch), self.patch_dim, **placement),
            "proj.bias": drawn((dim,), self.patch_dim, **placement),
        }
        self.blocks = []
        for _ in range(depth):
            attention = PatchAttention(dim, heads, eps, theta, bias, **placement)
            mlp = SwiGlu(dim, mlp_dim, self.swiglu_limit, bias, **placement)
            self.blocks.append(TowerBlock(dim, eps, attention, mlp, **placement))
        self.post_layernorm = RMSNorm(dim, eps=eps, **placement)
        self.downsample = Downsample(dim, out_dim, merge, **placement)
        self.merger = Merger(out_dim, self.merger_dim, self.swiglu_limit, **placement)

    def __call__(self, pixel_values: Any, grid_thw: Any) -> Array:
        """Patches [N, patch_dim], and each image's (frames, rows, columns), to [N / merge^2, out_dim].

        `grid_thw` decides what is launched, so it is read on the host; give it to `cs.capture` by keyword.
        """
        with checks.blaming("GlmVisionTower"):
            grids = self._grids(grid_thw)
            patches, count = memory.adopt(pixel_values, "pixel_values"), sum(map(math.prod, grids))
            checks.array("pixel_values", patches, ["patches", self.patch_dim])
            if len(patches) != count:
                raise ValueError(
                    f"pixel_values must have the {count} patches of grid_thw, got {len(patches)}"
                )
        positions = placed_indices(patch_positions(grids, self.merge), self.device, "grid_thw")
        # Each frame attends only to itself. Frames of one size are a batch, and others are packed.
        lengths = [rows * columns for frames, rows, columns in grids for _ in range(frames)]
        batch, cu_seqlens = len(lengths), None
        if len(set(lengths)) > 1:
            batch, cu_seqlens = 1, placed_indices(np.cumsum([0, *lengths]), self.device, "grid_thw")

        weight, bias = self.patch_embed.values()
        patches = asarray(patches, device=self.device)  # First, since NumPy is slow to round to 16 bits.
        x = linear(self._input(patches), weight.reshape(self.dim, -1), bias)
        for block in self.blocks:
            x = block(x, positions, batch, cu_seqlens)
        return self.merger(self.downsample(self.post_layernorm(x)))

    def preprocess(self, images: ImageLike | Sequence[ImageLike]) -> tuple[Array, Array]:
        """One image or several as `(pixel_values, grid_thw)` on the host, in float32 and int64."""
        with checks.blaming("GlmVisionTower.preprocess"):
            patches, grids = zip(*map(self._patching.patches, load_images(images)), strict=True)
        return np.concatenate(patches), np.array(grids, np.int64)

    def embed(self, images: ImageLike | Sequence[ImageLike]) -> list[Array]:
        """The tokens of each image, row by row, in float32 on the model's device."""
        pixel_values, grid_thw = self.preprocess(images)
        tokens = copy(self(pixel_values, grid_thw), dtype=F32)
        ends = (grid_thw.prod(axis=1).cumsum() // self.merge**2).tolist()
        return [tokens[start:end] for start, end in itertools.pairwise([0, *ends])]

    def _grids(self, grid_thw: Any) -> list[list[int]]:
        array = graphs.download_indices(memory.adopt_indices(grid_thw, "grid_thw"), "grid_thw")
        array = array[None] if array.shape == (3,) else array
        checks.indices("grid_thw", array, ["images", 3])
        checks.count("the number of images in grid_thw", len(array))
        for grid in array.tolist():
            if min(grid) < 1 or grid[1] % self.merge or grid[2] % self.merge:
                raise ValueError(
                    "each of grid_thw must be positive (frames, rows, columns), with rows and columns "
                    f"multiples of {self.merge}, got {grid}"
                )
        return array.tolist()

    @cached_property
    def _patching(self) -> Patching:
        settings = self._settings("preprocessor_config.json")
        if not settings.values:  # Newer checkpoints keep every processor's settings in one file.
            settings = self._settings("processor_config.json").section("image_processor")
        sizes = self.patch_size, self.temporal_patch_size, self.merge
        return Patching.of(settings, *sizes, pads=self.swiglu_limit is not None)

    @classmethod
    def _arguments(cls, config: Config) -> dict[str, Any]:
        family = config.choice("model_type", "glm_ocr", "glm5_next", "glm_ocr_vision", "glm5_next_vision")
        vision = config if family.endswith("_vision") else config.section("vision_config")
        rope = vision.section("rope_parameters")
        rope.choice("rope_type", "axial", "default")
        vision.choice("hidden_act", "silu")
        vision.choice("in_channels", CHANNELS)
        arguments = {
            "dim": vision.count("hidden_size", 1024),
            "depth": vision.count("depth", 24),
            "heads": vision.count("num_heads", 16),
            "mlp_dim": vision.count("intermediate_size", 4096),
            "out_dim": vision.count("out_hidden_size", 1536),
            "patch_size": vision.count("patch_size", 14),
            "temporal_patch_size": vision.count("temporal_patch_size", 2),
            "merge": vision.count("spatial_merge_size", 2),
            "eps": vision.number("rms_norm_eps", 1e-5),
            "rope_theta": rope.number("rope_theta", 10000.0),
            "bias": vision.choice("attention_bias", True, False),
        }
        if family.startswith("glm5_next"):
            arguments["merger_dim"] = vision.count("projection_intermediate_size", 10240)
            arguments["swiglu_limit"] = vision.number("swiglu_limit", 10.0)
        return arguments
