"""sam_attention by both methods: worked values, the formula, and what it refuses."""

import gemm_helpers
import numpy as np
import pytest
from array_helpers import fetch
from attention_helpers import DIM, along_first, assert_near, assert_tokens, filled, formula, random_qkv
from gemm_helpers import LAYOUTS, normal
from hypothesis import given, settings, strategies as st

import cuspear as cs
from cuspear.dtypes import BF16, F16, F32, F64
from cuspear.ops.dispatch import dry_run
from cuspear.runtime.target import Target

place = gemm_helpers.place
both_methods = pytest.mark.parametrize("method", ["flash", "dense"])


def sam_formula(q, k, v, rel_pos_h, rel_pos_w, grid):
    """With the bias as SAM's own code builds it, and NumPy's interpolation."""

    def by_pair(table, side):
        samples = (np.arange(2 * side - 1) + 0.5) * len(table) / (2 * side - 1) - 0.5
        resized = np.stack([np.interp(samples, range(len(table)), x) for x in table.astype(F64).T], axis=1)
        return resized[np.subtract.outer(range(side), range(side)) + side - 1]

    on_grid = q.astype(F64).reshape(*q.shape[:2], *grid, -1)
    rows = np.einsum("bhyxd,ykd->bhyxk", on_grid, by_pair(rel_pos_h, grid[0]))
    columns = np.einsum("bhyxd,xkd->bhyxk", on_grid, by_pair(rel_pos_w, grid[1]))
    return formula(q, k, v, mask=(rows[..., :, None] + columns[..., None, :]).reshape(*q.shape[:3], -1))[0]


def random_inputs(grid, dtype=BF16, table_rows=None):
    tokens, table_rows = grid[0] * grid[1], table_rows or [2 * side - 1 for side in grid]
    tables = [normal((rows, DIM), dtype, seed, scale=1 / 16) for seed, rows in enumerate(table_rows)]
    return *random_qkv(2, 2, 2, tokens, tokens, dtype=dtype), *tables


@both_methods
@pytest.mark.parametrize(("dtype", "table_dtype"), [(BF16, BF16), (BF16, F32), (F32, F32)], ids=str)
def test_the_bias_has_its_sign_its_axes_and_no_scale(place, method, dtype, table_dtype):
    qkv = along_first([1] * 6, dtype=dtype), along_first([0] * 6, dtype=dtype), filled(range(6), dtype=dtype)
    tables = (along_first(rows, dtype=table_dtype)[0, 0] for rows in ([0, 0, 1], [2, 0, 0, 0, 0]))
    out = cs.sam_attention(*map(place.put, (*qkv, *tables)), grid=(2, 3), scale=1 / 8, method=method)
    assert_tokens(out, [3.1805, 2.5, 2.5, 2.4873, 1.8068, 1.8068])


@both_methods
@pytest.mark.parametrize("grid", [(3, 1), (1, 3)])
def test_a_table_of_another_length_is_interpolated(place, method, grid):
    q, k, v = along_first([0.25] * 3), along_first([0] * 3), filled([1, 2, 4])
    short, full, single = (along_first(rows)[0, 0] for rows in ([0, 5, 10], [0, 2, 5, 8, 10], [0]))

    def attend(table):
        tables = (table, single) if grid[0] == 3 else (single, table)
        return fetch(cs.sam_attention(*map(place.put, (q, k, v, *tables)), grid=grid, method=method))

    np.testing.assert_array_equal(attend(short), attend(full))
    assert (attend(short) != attend(single)).all()


@both_methods
@settings(max_examples=15)
@given(grid=st.tuples(st.integers(1, 6), st.sampled_from([1, 2, 7, 14, 33, 64, 65])), is_tall=st.booleans())
def test_any_grid_follows_the_formula(place, method, grid, is_tall):
    grid = grid[::-1] if is_tall else grid
    arrays = random_inputs(grid)
    assert_near(
        cs.sam_attention(*map(place.put, arrays), grid=grid, method=method), sam_formula(*arrays, grid)
    )


@pytest.mark.parametrize("backend", ["hopper", "portable"])
@pytest.mark.parametrize("grid", [(64, 64), (63, 63), (40, 40), (50, 70), (14, 14)], ids=str)
def test_usual_grids_take_one_launch(grid, backend):
    qkv = np.empty((1, 24, grid[0] * grid[1], DIM), BF16)
    tables = (np.empty((2 * side - 1, DIM), BF16) for side in grid)
    with dry_run(Target(backend=backend)) as plans:
        cs.sam_attention(qkv, qkv, qkv, *tables, grid=grid)
    assert len(plans[0].launches) == 1


@settings(max_examples=15)
@given(table_rows=st.tuples(st.integers(1, 40), st.integers(1, 40)))
def test_tables_of_any_length_follow_the_formula(place, table_rows):
    arrays = random_inputs((4, 7), F32, table_rows)
    assert_near(cs.sam_attention(*map(place.put, arrays), grid=(4, 7)), sam_formula(*arrays, (4, 7)))


@both_methods
@pytest.mark.parametrize("layout", ["aligned", "misaligned", "reversed"])
def test_any_view_is_read_and_written(place, method, layout):
    arrays = random_inputs((5, 14))
    views = [place.view(x, LAYOUTS[layout]) for x in arrays]
    out = place.view(np.full(arrays[0].shape, np.nan, BF16), LAYOUTS[layout])
    assert cs.sam_attention(*views, grid=(5, 14), method=method, out=out) is out
    assert_near(out, sam_formula(*arrays, (5, 14)))


@both_methods
def test_an_empty_batch(place, method):
    q, _, _, *tables = map(place.put, random_inputs((2, 3)))
    assert cs.sam_attention(q[:0], q[:0], q[:0], *tables, grid=[2, 3], method=method).shape == (0, 2, 6, DIM)


Q, TABLE = np.zeros((1, 2, 6, 8), F16), np.zeros((3, 8), F16)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"grid": 6}, TypeError, "grid must be a pair"),
        ({"grid": (2.0, 3)}, TypeError, "each side of grid must be an integer"),
        ({"grid": (-2, -3)}, ValueError, "each side of grid must be at least 1"),
        ({"grid": (3, 3)}, ValueError, "a grid of 3 x 3 needs 9 tokens in q, got 6"),
        ({"k": Q[:, :1], "v": Q[:, :1]}, ValueError, r"k must have shape \[1, 2, 6, 8\]"),
        ({"rel_pos_h": TABLE[:, :4]}, ValueError, r"rel_pos_h must have shape \[rows, 8\]"),
        ({"rel_pos_w": TABLE[:0]}, ValueError, "the number of rows of rel_pos_w must be at least 1"),
        ({"rel_pos_w": TABLE.astype(BF16)}, TypeError, "rel_pos_w must be float16 or float32"),
        ({"method": "naive"}, ValueError, "method must be 'flash' or 'dense'"),
    ],
)
def test_bad_arguments_are_refused_by_name(changes, error, message):
    arguments = {"q": Q, "k": Q, "v": Q, "rel_pos_h": TABLE, "rel_pos_w": TABLE, "grid": (2, 3)}
    with pytest.raises(error, match=f"^sam_attention: {message}"):
        cs.sam_attention(**arguments | changes)
