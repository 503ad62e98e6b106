"""Plans for the attention of a SAM layer, from its packed q, k and v: over the whole grid, or in windows."""

from cuspear.dtypes import F32
from cuspear.kernels.attention.sam import fitted_table, plan_sam
from cuspear.kernels.copy import plan_copy, staged_input
from cuspear.kernels.divisor import divisor
from cuspear.runtime.kernel import Kernel
from cuspear.runtime.plan import Plan, ceil_div, round_up
from cuspear.runtime.target import PORTABLE, SHARED_BYTES
from cuspear.runtime.tensor import Tensor

WARPS = 8
SLOTS = 16  # For each row of a window; see cuda_src/attention/sam_window.cuh.
MAX_WINDOW_DIM = 80  # More would spill registers.


def plan_sam_layer(
    plan: Plan,
    out: Tensor,
    *,
    qkv: Tensor,
    padding: Tensor,
    rel_pos_h: Tensor,
    rel_pos_w: Tensor,
    window: int | None,
) -> None:
    if out.size == 0:
        return
    out = out.reshape(*qkv.shape[:3], *qkv.shape[4:])
    if window is None:
        _plan_whole_grids(plan, out, qkv, rel_pos_h, rel_pos_w)
    elif _fits_one_block(qkv, window):
        _plan_windows_in_place(plan, out, qkv, padding, rel_pos_h, rel_pos_w, window)
    else:
        _plan_partitioned(plan, out, qkv, padding, rel_pos_h, rel_pos_w, window)


def _plan_whole_grids(plan: Plan, out: Tensor, qkv: Tensor, rel_pos_h: Tensor, rel_pos_w: Tensor) -> None:
    batch, height, width, _, heads, dim = qkv.shape
    qkv = staged_input(plan, qkv, lambda x: x.merged(1) is not None)
    out, q, k, v = (
        x.reshape(batch, height * width, heads, dim).swapaxes(1, 2)
        for x in (out, *(qkv[:, :, :, part] for part in range(3)))
    )
    tables = {"rel_pos_h": rel_pos_h, "rel_pos_w": rel_pos_w}
    plan_sam(plan, out, q=q, k=k, v=v, **tables, grid=(height, width), scale=dim**-0.5, method="flash")


def _shared_bytes(window: int, dim: int) -> int:
    tiles = 2 * (window + 2) * SLOTS * dim * 2  # k, v and two tables of 32 rows.
    return round_up(tiles + 2 * WARPS * 16 * (SLOTS + 1) * 4, 1024)


def _fits_one_block(qkv: Tensor, window: int) -> bool:
    dim = qkv.shape[-1]
    has_room = (
        window <= SLOTS and dim <= MAX_WINDOW_DIM and _shared_bytes(window, dim) <= SHARED_BYTES[PORTABLE]
    )
    return qkv.dtype != F32 and dim % 16 == 0 and has_room


def _plan_windows_in_place(
    plan: Plan, out: Tensor, qkv: Tensor, padding: Tensor, rel_pos_h: Tensor, rel_pos_w: Tensor, window: int
) -> None:
    batch, height, width, _, heads, dim = qkv.shape
    inputs = {
        "qkv": qkv,
        "padding": padding,
        "rel_pos_h": fitted_table(plan, rel_pos_h, 2 * window - 1, qkv.dtype),
        "rel_pos_w": fitted_table(plan, rel_pos_w, 2 * window - 1, qkv.dtype),
    }
    inputs = {name: staged_input(plan, x, Tensor.is_vectorized) for name, x in inputs.items()}
    down, across, shared_bytes = ceil_div(height, window), ceil_div(width, window), _shared_bytes(window, dim)
    options = {"T": qkv.dtype, "kDim": dim, "kSide": window, "kWarps": WARPS, "kSharedBytes": shared_bytes}
    plan.launch(
        Kernel("attention/sam_window.cuh", "attention::sam_window", **options),
        grid=batch * down * across * heads,
        block=32 * WARPS,
        shared_bytes=shared_bytes,
        out=out,
        **inputs,
        heads=divisor(heads),
        windows_across=divisor(across),
        windows_down=divisor(down),
        height=height,
        width=width,
        scale=dim**-0.5,
    )


def _plan_partitioned(
    plan: Plan, out: Tensor, qkv: Tensor, padding: Tensor, rel_pos_h: Tensor, rel_pos_w: Tensor, window: int
) -> None:
    """For any type and size: copy each window to a grid of its own, attend there, and copy back."""
    batch, height, width = qkv.shape[:3]
    down, across = ceil_div(height, window), ceil_div(width, window)
    windows = plan.empty((batch * down * across, window, window, *qkv.shape[3:]), qkv.dtype)
    attended = plan.empty((*windows.shape[:3], *out.shape[3:]), out.dtype)

    def matching_parts(grid: Tensor, partitioned: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Views of equal shape: the whole windows, and those that are cut below, to the right, or both."""
        token = grid.shape[3:]
        partitioned = partitioned.reshape(batch, down, across, window, window, *token).swapaxes(2, 3)
        pairs = []
        for ys, window_rows, rows in _spans(height, window):
            for xs, window_columns, columns in _spans(width, window):
                part = partitioned[:, window_rows, :rows, window_columns, :columns]
                pairs.append((grid[:, ys, xs].reshape(*part.shape), part))
        return pairs

    if height % window or width % window:
        plan_copy(plan, windows, padding.broadcast_to(windows.shape))
    for in_grid, in_windows in matching_parts(qkv, windows):
        plan_copy(plan, in_windows, in_grid)
    _plan_whole_grids(plan, attended, windows, rel_pos_h, rel_pos_w)
    for in_grid, in_windows in matching_parts(out, attended):
        plan_copy(plan, in_grid, in_windows)


def _spans(side: int, window: int) -> list[tuple[slice, slice, int]]:
    """Along one axis, the tokens, the numbers and the length of the whole windows, and of the cut one."""
    whole, rest = divmod(side, window)
    spans = [(slice(side - rest), slice(whole), window), (slice(side - rest, side), slice(whole, None), rest)]
    return [span for span, count in zip(spans, (whole, rest), strict=True) if count]
