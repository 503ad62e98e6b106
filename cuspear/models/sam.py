"""The image encoder of Segment Anything."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from cuspear.arrays import Seed
from cuspear.dtypes import BF16, F32, Array
from cuspear.models.config import Config
from cuspear.models.convolution import Convolution, PatchEmbedding
from cuspear.models.images import ImageLike, load_images, normalized, resized, statistics
from cuspear.models.model import Model
from cuspear.models.parts import check_heads
from cuspear.nn.layer import Layer
from cuspear.nn.linear import Linear
from cuspear.nn.loading import renamed
from cuspear.nn.norm import LayerNorm
from cuspear.nn.parameters import checked_placement, drawn
from cuspear.ops import checks
from cuspear.ops.dispatch import copy
from cuspear.ops.grid import add_positions, grid_attention
from cuspear.ops.linear import linear
from cuspear.runtime import memory

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
NECK_EPS = 1e-6

# From transformers' names to those of the original release, applied in this order.
_RENAMINGS = {
    "patch_embed.projection": "patch_embed.proj",
    "neck.conv1": "neck.0",
    "neck.layer_norm1": "neck.1",
    "neck.conv2": "neck.2",
    "neck.layer_norm2": "neck.3",
    "layers.": "blocks.",
    ".layer_norm": ".norm",
}


def original_name(name: str) -> str:
    for ours, original in _RENAMINGS.items():
        name = name.replace(ours, original)
    return name


def sam_arguments(config: Config) -> dict[str, Any]:
    """The sizes of a SamEncoder, from transformers' keys."""
    config.choice("hidden_act", "gelu")
    config.choice("num_channels", 3)
    for key in ("qkv_bias", "use_abs_pos", "use_rel_pos"):
        config.choice(key, True)
    dim = config.count("hidden_size", 768)
    return {
        "dim": dim,
        "depth": config.count("num_hidden_layers", 12),
        "heads": config.count("num_attention_heads", 12),
        "global_layers": config.counts("global_attn_indexes", (2, 5, 8, 11), minimum=0),
        "mlp_dim": config.count("mlp_dim", int(config.number("mlp_ratio", 4) * dim)),
        "out_channels": config.count("output_channels", 256),
        "image_size": config.count("image_size", 1024),
        "patch_size": config.count("patch_size", 16),
        "window": config.count("window_size", 14, minimum=0),
        "eps": config.number("layer_norm_eps", 1e-6),
    }


class SamAttention(Layer):
    """residual + attention over [B, gh, gw, dim]. Its tables are made for a square of `side`."""

    def __init__(self, dim: int, heads: int, side: int, window: int | None, **placement: Any) -> None:
        self.heads, self.window, head_dim = heads, window, dim // heads
        self.qkv = Linear(dim, 3 * dim, **placement)
        self.proj = Linear(dim, dim, **placement)
        self.rel_pos_h = drawn((2 * side - 1, head_dim), head_dim, **placement)
        self.rel_pos_w = drawn((2 * side - 1, head_dim), head_dim, **placement)

    def __call__(self, x: Array, residual: Array) -> Array:
        assert self.qkv.bias is not None
        # Windows are filled up with zero tokens, whose projection is the bias.
        padding = self.qkv.bias.reshape(3, self.heads, -1)
        qkv = self.qkv(x).reshape(*x.shape[:3], *padding.shape)
        mixed = grid_attention(qkv, padding, self.rel_pos_h, self.rel_pos_w, window=self.window)
        return self.proj(mixed, residual=residual)


class SamBlock(Layer):
    def __init__(self, dim: int, mlp_dim: int, eps: float, attention: SamAttention, **placement: Any) -> None:
        self.layer_norm1 = LayerNorm(dim, eps=eps, **placement)
        self.attn = attention
        self.layer_norm2 = LayerNorm(dim, eps=eps, **placement)
        self.mlp = {"lin1": Linear(dim, mlp_dim, **placement), "lin2": Linear(mlp_dim, dim, **placement)}

    def __call__(self, x: Array) -> Array:
        x = self.attn(self.layer_norm1(x), residual=x)
        up, down = self.mlp.values()
        hidden = linear(self.layer_norm2(x), up.weight, up.bias, activation="gelu")
        return down(hidden, residual=x)


class SamEncoder(Model):
    """Images [B, 3, H, W] to features [B, out_channels, H / patch_size, W / patch_size].

    The defaults are ViT-B's. The layers in `global_layers` attend over the whole grid, and the others within
    squares of `window` tokens a side (0 for no windows). For a size other than `image_size`, the positions
    are resized bicubically and the global layers' tables linearly.
    """

    def __init__(
        self,
        dim: int = 768,
        depth: int = 12,
        heads: int = 12,
        *,
        global_layers: Sequence[int] = (2, 5, 8, 11),
        mlp_dim: int | None = None,
        out_channels: int = 256,
        image_size: int = 1024,
        patch_size: int = 16,
        window: int = 14,
        eps: float = 1e-6,
        dtype: Any = BF16,
        device: str | None = None,
        rng: Seed = None,
    ) -> None:
        with checks.blaming("SamEncoder"):
            self.dim, self.heads = checks.count("dim", dim), checks.count("heads", heads)
            self.depth, self.window = checks.count("depth", depth), checks.count("window", window, minimum=0)
            self.mlp_dim = checks.count("mlp_dim", 4 * dim if mlp_dim is None else mlp_dim)
            self.out_channels = checks.count("out_channels", out_channels)
            self.patch_size = checks.count("patch_size", patch_size)
            self.image_size = self._checked_side("image_size", image_size)
            self.global_layers = [checks.count("each of global_layers", i, minimum=0) for i in global_layers]
            check_heads(dim, heads)
            placement = checked_placement(dtype, device, rng)

        side = image_size // patch_size
        self.patch_embed = {"projection": PatchEmbedding(dim, patch_size, **placement)}
        self.pos_embed = drawn((1, side, side, dim), dim, **placement)
        self.layers = []
        for index in range(depth):
            own_window = None if index in self.global_layers else window or None
            attention = SamAttention(dim, heads, own_window or side, own_window, **placement)
            self.layers.append(SamBlock(dim, self.mlp_dim, eps, attention, **placement))
        self.neck: dict[str, Convolution | LayerNorm] = {
            "conv1": Convolution(dim, out_channels, 1, **placement),
            "layer_norm1": LayerNorm(out_channels, eps=NECK_EPS, **placement),
            "conv2": Convolution(out_channels, out_channels, 3, **placement),
            "layer_norm2": LayerNorm(out_channels, eps=NECK_EPS, **placement),
        }

    def __call__(self, pixel_values: Any) -> Array:
        with checks.blaming("SamEncoder"):
            pixels = self._pixels(pixel_values)
        return copy(self._tokens(pixels).transpose(0, 3, 1, 2))

    def preprocess(self, images: ImageLike | Sequence[ImageLike]) -> Array:
        """One image or several as float32 pixel values on the host, [B, 3, image_size, image_size].

        Each is scaled until its longer side fits, normalised, and padded with zeros below and to the right.
        """
        with checks.blaming("SamEncoder.preprocess"):
            loaded, size = load_images(images), self.image_size
            batch = np.zeros((len(loaded), 3, size, size), F32)
            for pixels, image in zip(batch, loaded, strict=True):
                width, height = (max(int(side * size / max(image.size) + 0.5), 1) for side in image.size)
                fitted = resized(image, height=height, width=width, method="bilinear")
                pixels[:, :height, :width] = normalized(fitted, *self._statistics)
        return batch

    def embed(self, images: ImageLike | Sequence[ImageLike]) -> Array:
        """The features of one image or several, in float32 on the model's device."""
        return copy(self._tokens(self._input(self.preprocess(images))).transpose(0, 3, 1, 2), dtype=F32)

    def _tokens(self, pixels: Array) -> Array:
        """The features with the channels last."""
        project = self.patch_embed["projection"]
        shape = (len(pixels), *(side // self.patch_size for side in pixels.shape[2:]), self.dim)
        if shape[1:] == self.pos_embed.shape[1:]:
            x = project(pixels, residual=np.broadcast_to(self.pos_embed, shape))
        else:
            x = add_positions(project(pixels), self.pos_embed[0])
        for block in self.layers:
            x = block(x)
        for step in self.neck.values():
            x = step(x)
        return x

    def _pixels(self, pixel_values: Any) -> Array:
        pixels = memory.adopt(pixel_values, "pixel_values")
        checks.array("pixel_values", pixels, ["batch", 3, "height", "width"])
        for side in pixels.shape[2:]:
            self._checked_side("each side of pixel_values", side)
        return self._input(pixels)

    def _checked_side(self, name: str, side: int) -> int:
        if checks.count(name, side) % self.patch_size:
            raise ValueError(f"{name} must be a multiple of the patch size, {self.patch_size}, got {side}")
        return int(side)

    @cached_property
    def _statistics(self) -> tuple[Sequence[float], Sequence[float]]:
        return statistics(self._settings("preprocessor_config.json"), MEAN, STD)

    @classmethod
    def _arguments(cls, config: Config) -> dict[str, Any]:
        config.choice("model_type", "sam", "sam_vision_model")
        return sam_arguments(config.section("vision_config") if "vision_config" in config else config)

    def _stored_names(self, name: str) -> list[str]:
        return [f"vision_encoder.{name}", f"image_encoder.{original_name(name)}", name, original_name(name)]

    def _respelled(self, tensors: Mapping[str, Array], prefix: str) -> Mapping[str, Array]:
        ours = {prefix + original_name(name): prefix + name for name in self.state_dict()}
        return renamed(tensors, ours)
