"""The private ops of image encoders, on grids of tokens [B, gh, gw, C]."""

from cuspear.dtypes import Array
from cuspear.kernels.attention.flash_tiling import PADDED_DIMS
from cuspear.kernels.attention.sam_layer import plan_sam_layer
from cuspear.kernels.grid import plan_add_positions, plan_neighbourhoods
from cuspear.ops import checks
from cuspear.ops.checks import Result
from cuspear.ops.dispatch import Op, copy
from cuspear.ops.sam import check_tables
from cuspear.reference import grid as reference
from cuspear.runtime.plan import ceil_div

MAX_HEAD_DIM = PADDED_DIMS[-1]


def patches(images: Array, side: int) -> Array:
    """Images [B, C, gh * side, gw * side] as [B, gh, gw, C * side * side], in the order of conv weights."""
    batch, channels, height, width = images.shape
    cut = images.reshape(batch, channels, height // side, side, width // side, side)
    gathered = copy(cut.transpose(0, 2, 4, 1, 3, 5))
    return gathered.reshape(*gathered.shape[:3], channels * side * side)


def neighbourhoods(x: Array, *, stride: int = 1) -> Array:
    """The 3 x 3 tokens around every `stride`-th, with zeros beyond the edges, as [C, 3, 3] on one axis."""
    return NEIGHBOURHOODS({"x": x}, stride=stride)


def add_positions(x: Array, table: Array, *, out: Array = None) -> Array:
    """x + table, with the table [rows, columns, C] resized bicubically to the grid."""
    return ADD_POSITIONS({"x": x, "table": table}, out)


def grid_attention(
    qkv: Array, padding: Array, rel_pos_h: Array, rel_pos_w: Array, *, window: int | None
) -> Array:
    """`sam_attention` from qkv [B, gh, gw, 3, H, D] to [B, gh, gw, H * D], within square windows if given.

    Windows that overhang the grid are filled with the token `padding` [3, H, D], which is attended to.
    """
    arrays = {"qkv": qkv, "padding": padding, "rel_pos_h": rel_pos_h, "rel_pos_w": rel_pos_w}
    return GRID_ATTENTION(arrays, window=window)


def _check_grid(name: str, x: Array, token: list[int | str]) -> None:
    checks.array(name, x, ["batch", "rows", "columns", *token])
    if 0 in x.shape[1:]:
        raise ValueError(f"only the batch of {name} may be empty, got shape {list(x.shape)}")


def _check_neighbourhoods(x: Array, stride: int) -> Result:
    _check_grid("x", x, ["channels"])
    batch, height, width, channels = x.shape
    checks.count("stride", stride)
    return Result((batch, ceil_div(height, stride), ceil_div(width, stride), 9 * channels), x.dtype)


def _check_add_positions(x: Array, table: Array) -> Result:
    _check_grid("x", x, ["channels"])
    checks.array("table", table, ["rows", "columns", x.shape[3]], [x.dtype])
    checks.count("the size of table", table.size)
    return Result(x.shape, x.dtype)


def _check_attention(
    qkv: Array, padding: Array, rel_pos_h: Array, rel_pos_w: Array, window: int | None
) -> Result:
    _check_grid("qkv", qkv, [3, "heads", "dim"])
    heads, dim = qkv.shape[4:]
    if dim > MAX_HEAD_DIM:
        raise ValueError(f"a head can have up to {MAX_HEAD_DIM} channels, got {dim}")
    checks.array("padding", padding, qkv.shape[3:], [qkv.dtype])
    check_tables(rel_pos_h, rel_pos_w, qkv)
    if window is not None:
        checks.count("window", window)
    return Result((*qkv.shape[:3], heads * dim), qkv.dtype)


NEIGHBOURHOODS = Op("neighbourhoods", _check_neighbourhoods, reference.neighbourhoods, plan_neighbourhoods)
ADD_POSITIONS = Op("add_positions", _check_add_positions, reference.add_positions, plan_add_positions)
GRID_ATTENTION = Op("grid_attention", _check_attention, reference.grid_attention, plan_sam_layer)
