"""The image encoder of DeepSeek-OCR: SAM, two convolutions that leave a 16th of its tokens, and CLIP."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from cuspear.arrays import Seed, zeros
from cuspear.dtypes import BF16, F32, Array
from cuspear.models.config import Config
from cuspear.models.convolution import Convolution
from cuspear.models.deep_encoder_views import views
from cuspear.models.images import ImageLike, load_image
from cuspear.models.model import Model
from cuspear.models.parts import check_heads
from cuspear.models.sam import SamEncoder, original_name, sam_arguments
from cuspear.nn.layer import Layer
from cuspear.nn.linear import Linear
from cuspear.nn.norm import LayerNorm
from cuspear.nn.parameters import checked_placement, drawn
from cuspear.ops import checks
from cuspear.ops.attention import flash_attention
from cuspear.ops.dispatch import copy
from cuspear.ops.grid import add_positions
from cuspear.ops.linear import linear


class CompressedSam(SamEncoder):
    """SAM under its original tensor names, and the two convolutions. The channels of its result are last."""

    def __init__(self, sizes: Mapping[str, Any], channels: Sequence[int], **placement: Any) -> None:
        super().__init__(**sizes, **placement)
        self.net_2 = Convolution(self.out_channels, channels[0], 3, stride=2, **placement)
        self.net_3 = Convolution(channels[0], channels[1], 3, stride=2, **placement)

    def __call__(self, pixel_values: Any) -> Array:
        return self.net_3(self.net_2(self._tokens(self._pixels(pixel_values))))

    def _parameters(self, prefix: str = "") -> Iterator[Any]:
        for parameter in super()._parameters():
            renamed = {prefix + original_name(name): view for name, view in parameter.views.items()}
            yield parameter._replace(views=renamed)


class ClipBlock(Layer):
    def __init__(self, dim: int, heads: int, mlp_dim: int, eps: float, **placement: Any) -> None:
        self.heads = heads
        self.layer_norm1 = LayerNorm(dim, eps=eps, **placement)
        self.self_attn = {
            "qkv_proj": Linear(dim, 3 * dim, **placement),
            "out_proj": Linear(dim, dim, **placement),
        }
        self.layer_norm2 = LayerNorm(dim, eps=eps, **placement)
        self.mlp = {"fc1": Linear(dim, mlp_dim, **placement), "fc2": Linear(mlp_dim, dim, **placement)}

    def __call__(self, x: Array) -> Array:
        (project, join), (up, down) = self.self_attn.values(), self.mlp.values()
        qkv = project(self.layer_norm1(x)).reshape(*x.shape[:2], 3, self.heads, x.shape[2] // self.heads)
        mixed = flash_attention(qkv[:, :, 0], qkv[:, :, 1], qkv[:, :, 2], layout="bthd")
        x = join(mixed.reshape(x.shape), residual=x)
        hidden = linear(self.layer_norm2(x), up.weight, up.bias, activation="quick_gelu")
        return down(hidden, residual=x)


class Clip(Layer):
    """CLIP's transformer, from a grid of tokens [B, gh, gw, dim] to [B, gh * gw, dim]."""

    def __init__(
        self, dim: int, depth: int, heads: int, mlp_dim: int, side: int, eps: float, **placement: Any
    ) -> None:
        self.side = side
        self.embeddings = {
            "class_embedding": drawn((dim,), dim, **placement),
            "position_embedding.weight": drawn((1 + side * side, dim), dim, **placement),
        }
        self.pre_layrnorm = LayerNorm(dim, eps=eps, **placement)  # Spelled as in the checkpoints.
        self.transformer = {
            "layers": [ClipBlock(dim, heads, mlp_dim, eps, **placement) for _ in range(depth)]
        }

    def __call__(self, grid: Array) -> Array:
        batch, height, width, dim = grid.shape
        class_token, positions = self.embeddings.values()
        x = zeros((batch, 1 + height * width, dim), dtype=self.dtype, device=self.device)
        add_positions(
            np.broadcast_to(class_token, (batch, 1, 1, dim)), positions[None, :1], out=x[:, None, :1]
        )
        add_positions(
            grid, positions[1:].reshape(self.side, self.side, dim), out=x[:, 1:].reshape(grid.shape)
        )
        x = self.pre_layrnorm(x)
        for block in self.transformer["layers"]:
            x = block(x)
        return x[:, 1:]


class DeepEncoder(Model):
    """Images [B, 3, H, W] of whole patches to tokens [B, gh * gw, out_dim], one for 4 x 4 patches.

    The defaults are DeepSeek-OCR's. `sam` holds the sizes of a SamEncoder, and `mid_channels` is the width
    between the two convolutions. The other sizes are CLIP's, whose positions are a square of `clip_grid`.
    """

    prefixes = ("model.", "")

    def __init__(
        self,
        dim: int = 1024,
        depth: int = 24,
        heads: int = 16,
        *,
        mlp_dim: int | None = None,
        out_dim: int = 1280,
        sam: Mapping[str, Any] | None = None,
        mid_channels: int = 512,
        clip_grid: int = 16,
        eps: float = 1e-5,
        dtype: Any = BF16,
        device: str | None = None,
        rng: Seed = None,
    ) -> None:
        with checks.blaming("DeepEncoder"):
            self.dim, self.heads = checks.count("dim", dim), checks.count("heads", heads)
            self.depth, self.out_dim = checks.count("depth", depth), checks.count("out_dim", out_dim)
            self.mlp_dim = checks.count("mlp_dim", 4 * dim if mlp_dim is None else mlp_dim)
            channels = checks.count("mid_channels", mid_channels), dim
            side = checks.count("clip_grid", clip_grid)
            check_heads(dim, heads)
            placement = checked_placement(dtype, device, rng)
        self.sam_model = CompressedSam(sam or {}, channels, **placement)
        self.vision_model = Clip(dim, depth, heads, self.mlp_dim, side, eps, **placement)
        self.projector = {"layers": Linear(2 * dim, out_dim, **placement)}
        self.image_newline = drawn((out_dim,), out_dim, **placement)
        self.view_seperator = drawn((out_dim,), out_dim, **placement)  # Spelled as in the checkpoints.

    def __call__(self, pixel_values: Any) -> Array:
        with checks.blaming("DeepEncoder"):
            grid = self._grid(pixel_values)
        return grid.reshape(len(grid), grid.shape[1] * grid.shape[2], self.out_dim)

    def preprocess(self, image: ImageLike, *, size: int = 1024) -> Array:
        """An image as float32 pixel values on the host, [1, 3, size, size].

        A `size` of up to 640 stretches the image. A larger one fits it, centred on grey.
        """
        with checks.blaming("DeepEncoder.preprocess"):
            return views(load_image(image), self.sam_model._checked_side("size", size), tiled=False).whole

    def embed(self, image: ImageLike, *, size: int = 1024, tiled: bool = False) -> Array:
        """The sequence that the language model reads, [tokens, out_dim], in float32 on the model's device.

        With `tiled`, an image with a side over 640 is also seen as 2 to 6 tiles of 640, which come first.
        """
        with checks.blaming("DeepEncoder.embed"):
            checks.choice("tiled", tiled, (False, True))
            seen = views(load_image(image), self.sam_model._checked_side("size", size), tiled)
        return self._sequence(*seen)

    def _grid(self, pixel_values: Any) -> Array:
        compressed = self.sam_model(pixel_values)
        both = zeros((*compressed.shape[:3], 2 * self.dim), dtype=self.dtype, device=self.device)
        copy(self.vision_model(compressed).reshape(compressed.shape), out=both[..., : self.dim])
        copy(compressed, out=both[..., self.dim :])
        return self.projector["layers"](both)

    def _sequence(self, whole: Array, tiles: Array = None) -> Array:
        """From the pixel values of the whole view [1, 3, H, W] and of any tiles [rows, columns, 3, H, W]."""
        mosaics = []  # Each is [row of tiles, y, column of tiles, x, channel].
        for pixels in [whole[None]] if tiles is None else [tiles, whole[None]]:
            grids = self._grid(pixels.reshape(-1, *pixels.shape[2:]))
            mosaics.append(grids.reshape(*pixels.shape[:2], *grids.shape[1:]).transpose(0, 2, 1, 3, 4))
        lengths = [m.shape[0] * m.shape[1] * (m.shape[2] * m.shape[3] + 1) for m in mosaics]
        sequence = zeros((sum(lengths) + 1, self.out_dim), dtype=F32, device=self.device)
        for mosaic, length, end in zip(mosaics, lengths, itertools.accumulate(lengths), strict=True):
            lines = sequence[end - length : end].reshape(*mosaic.shape[:2], -1, self.out_dim)
            copy(mosaic, out=lines[:, :, :-1].reshape(mosaic.shape))
            copy(np.broadcast_to(self.image_newline, lines[:, :, -1].shape), out=lines[:, :, -1])
        copy(self.view_seperator, out=sequence[-1])
        return sequence

    @classmethod
    def _arguments(cls, config: Config) -> dict[str, Any]:
        vision = config.section("vision_config")
        sam, clip = vision.section("sam_config"), vision.section("encoder_config")
        clip.choice("hidden_act", "quick_gelu")
        dim = clip.count("hidden_size", 1024)
        channels = sam.counts("downsample_channels", (512, dim))
        if channels[1:] != (dim,):
            raise ValueError(
                f"{sam.where}downsample_channels must be two widths, the second of them CLIP's {dim}, "
                f"got {list(channels)}"
            )
        return {
            "dim": dim,
            "depth": clip.count("num_hidden_layers", 24),
            "heads": clip.count("num_attention_heads", 16),
            "mlp_dim": clip.count("intermediate_size", 4096),
            "out_dim": config.section("text_config").count("hidden_size", config.count("hidden_size", 1280)),
            "sam": sam_arguments(sam),
            "mid_channels": channels[0],
            "clip_grid": clip.count("image_size", 224) // clip.count("patch_size", 14),
            "eps": clip.number("layer_norm_eps", 1e-5),
        }
