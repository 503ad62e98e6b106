"""The Layer base class, as a user's own subclass sees it, and nn.Linear."""

import numpy as np
import pytest
from array_helpers import assert_close, assert_same, fetch, overwrite, put

import cuspear as cs
from cuspear.dtypes import BF16, F16, F32, F64, I32
from cuspear.runtime.memory import device_of
from cuspear.testing.case import ROUNDED_ONCE


class Block(cs.nn.Layer):
    """One of each thing that a layer can hold."""

    float32_parameters = ("decay",)

    def __init__(self, device, rng=0):
        rng = np.random.default_rng(rng)
        self.width = 8
        self.decay = cs.randn(8, dtype=F32, device=device, rng=rng)
        self.scale = cs.randn(8, device=device, rng=rng)
        self.both = cs.nn.Packed(
            cs.randn((16, 8), device=device, rng=rng), {"q": slice(0, 8), "k": slice(8, 16)}
        )
        self.layers = [cs.nn.Linear(8, 8, bias=bias, device=device, rng=rng) for bias in (True, False)]
        self.extras = {"pair": (cs.randn(8, device=device, rng=rng), put(device, [1, 2], I32))}
        self._table = cs.randn(8, dtype=F32, device=device, rng=rng)


NAMES = [
    "decay",
    "scale",
    "q",
    "k",
    "layers.0.weight",
    "layers.0.bias",
    "layers.1.weight",
    "extras.pair.0",
    "extras.pair.1",
]


def snapshot(layer):
    return {name: np.array(cs.asarray(view, device="cpu")) for name, view in layer.state_dict().items()}


def assert_holds(layer, tensors):
    assert list(layer.state_dict()) == list(tensors)
    for name, view in layer.state_dict().items():
        assert_same(view, tensors[name])


def test_finds_parameters_among_its_attributes(device):
    block = Block(device)
    assert list(block.state_dict()) == NAMES
    assert (block.dtype, block.device) == (BF16, device_of(block.scale))


def test_state_dict_views_are_live(device):
    block = Block(device)
    q = fetch(block.state_dict()["q"])
    overwrite(block.state_dict()["k"], 2.0)
    assert_same(block.both.array, np.vstack([q, np.full((8, 8), 2.0)]))


def test_loads_in_place_from_any_device_and_type(device):
    block, tensors = Block(device), snapshot(Block("cpu", rng=1))
    view = block.state_dict()["k"]
    block.load_state_dict({**tensors, "k": tensors["k"].astype(F64), "q": put(device, tensors["q"], F32)})
    assert_holds(block, tensors)
    assert_same(view, tensors["k"])


def test_loading_can_swap_its_own_parameters(device):
    block = Block(device)
    before, views = snapshot(block), block.state_dict()
    block.load_state_dict({"q": views["k"], "k": views["q"]}, strict=False)
    assert_holds(block, {**before, "q": before["k"], "k": before["q"]})


def test_loading_ignores_names_outside_the_prefix():
    block, tensors = Block("cpu"), snapshot(Block("cpu", rng=1))
    block.load_state_dict({"other.scale": None, **cs.nn.prefixed("model", tensors)}, prefix="model.")
    assert_holds(block, tensors)


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda t: t.pop("layers.1.weight"), ValueError, "missing tensors layers.1.weight"),
        (lambda t: t.update(stray=np.ones(1)), ValueError, "unexpected tensors stray"),
        (lambda t: t.update(k=np.ones(8)), ValueError, r"k must have shape \[8, 8\], got \[8\]"),
        (lambda t: t.update(k=np.ones((8, 8), np.int8)), TypeError, "k must be bfloat16, .* got int8"),
        (lambda t: t.update(k="weights"), TypeError, "k must be a NumPy, CuPy or other DLPack array"),
        (lambda t: t.clear(), ValueError, "missing tensors decay, .* and 1 more"),
    ],
)
def test_failed_load_names_the_tensor_and_changes_nothing(device, spoil, error, message):
    block, tensors = Block(device), snapshot(Block("cpu", rng=1))
    before = snapshot(block)
    spoil(tensors)
    with pytest.raises(error, match=f"^Block.load_state_dict: {message}"):
        block.load_state_dict(tensors)
    assert_holds(block, before)


def test_lenient_load_skips_names_but_still_checks_shapes():
    block = Block("cpu")
    before = snapshot(block)
    block.load_state_dict({"scale": np.ones(8), "stray": np.ones(1)}, strict=False)
    assert_holds(block, {**before, "scale": np.ones(8)})
    with pytest.raises(ValueError, match="scale must have shape"):
        block.load_state_dict({"scale": np.ones(9)}, strict=False)


def test_round_trip_through_a_file(device, tmp_path):
    saved, loaded = (cs.nn.Phalanx(64, kv_heads=2, device=device, rng=seed) for seed in (0, 1))
    cs.save(saved.state_dict(), tmp_path / "layer.safetensors")
    loaded.load_state_dict(cs.load(tmp_path / "layer.safetensors"))
    assert_same(loaded.weight.array, saved.weight.array)
    assert_holds(loaded, snapshot(saved))


@pytest.mark.parametrize(("dtype", "wide"), [(F16, F32), (F64, F64)], ids=str)
def test_to_converts_all_but_float32_parameters_integers_and_constants(dtype, wide):
    block = Block("cpu")
    before = snapshot(block)
    assert block.dtype == BF16
    assert block.to(dtype=dtype) is block
    types = {**dict.fromkeys(NAMES, dtype), "decay": wide, "extras.pair.1": I32}
    assert {name: view.dtype for name, view in block.state_dict().items()} == types
    assert (block.dtype, block.layers[0].dtype, block._table.dtype) == (dtype, dtype, F32)
    assert_holds(block, {name: values.astype(types[name]) for name, values in before.items()})


@pytest.mark.cuda
def test_to_moves_everything_there_and_back():
    block = Block("cpu")
    before = snapshot(block)
    assert block.to("cuda").device.startswith("cuda:")
    assert {device_of(x) for x in (*block.state_dict().values(), block._table)} == {block.device}
    assert_holds(block.to(dtype=F32), before)
    assert_holds(block.to("cpu", BF16), before)
    assert {device_of(x) for x in block.state_dict().values()} == {"cpu"}


def test_to_keeps_tied_weights_tied():
    block = Block("cpu")
    block.layers[1].weight = block.layers[0].weight
    block.to(dtype=F32)
    assert block.layers[1].weight is block.layers[0].weight


def test_to_refuses_bad_arguments_before_changing_anything():
    block = Block("cpu")
    with pytest.raises(ValueError, match=r"Block\.to: device must be"):
        block.to("gpu", F32)
    with pytest.raises(TypeError, match=r"Block\.to: dtype must be .* got int32"):
        block.to(dtype=I32)
    assert block.scale.dtype == BF16


def test_subclass_may_keep_its_own_dtype_and_device():
    class Scale(cs.nn.Layer):
        def __init__(self, *, dtype=cs.bfloat16, device=None):
            super().__init__()
            self.dtype, self.device = dtype, device
            self.weight = cs.zeros(4, dtype=dtype, device=device)

    assert repr(Scale(device="cpu").to(dtype=cs.float32)) == "Scale(dtype='float32', device='cpu')"


def test_repr_shows_options_and_sublayers():
    assert repr(cs.nn.Phalanx(64, kv_heads=2, device="cpu")).splitlines() == [
        "Phalanx(dim=64, kv_heads=2, head_dim=16, passes=2, dtype='bfloat16', device='cpu')",
        "  proj_out: Linear(in_features=64, out_features=64, dtype='bfloat16', device='cpu')",
    ]


def test_a_seed_gives_the_same_layer_on_every_device(device):
    expected = snapshot(cs.nn.Phalanx(32, device="cpu", rng=5))
    assert_holds(cs.nn.Phalanx(32, device=device, rng=5), expected)
    other = snapshot(cs.nn.Phalanx(32, device=device, rng=6))
    assert not any(np.array_equal(other[name], expected[name]) for name in expected)


@pytest.mark.parametrize("bias", [True, False])
def test_linear_and_its_gradients(device, bias):
    layer = cs.nn.Linear(64, 48, bias=bias, dtype=F32, device=device, rng=0)
    x, dy = (cs.randn((10, n), dtype=F32, device=device, rng=n) for n in (64, 48))
    weight = fetch(layer.weight)
    y, pullback = layer.vjp(x)
    dx, grads = pullback(dy)
    assert list(grads) == list(layer.state_dict()) == ["weight", "bias"][: 1 + bias]
    assert_same(layer(x), y)
    assert_close(y, fetch(x) @ weight.T + (fetch(layer.bias) if bias else 0), ROUNDED_ONCE[F32])
    assert_close(dx, fetch(dy) @ weight, ROUNDED_ONCE[F32])
    assert_close(grads["weight"], fetch(dy).T @ fetch(x), ROUNDED_ONCE[F32])
    if bias:
        assert_close(grads["bias"], fetch(dy).sum(axis=0), ROUNDED_ONCE[F32])


def test_linear_refuses_bad_sizes():
    with pytest.raises(ValueError, match="Linear: out_features must be at least 1, got 0"):
        cs.nn.Linear(4, 0, device="cpu")


def test_names_and_prefix_must_be_strings():
    layer = cs.nn.Linear(2, 2, device="cpu")
    with pytest.raises(TypeError, match="prefix must be a string, got None"):
        layer.load_state_dict(layer.state_dict(), prefix=None)
    with pytest.raises(TypeError, match="each name in tensors must be a string, got 0"):
        layer.load_state_dict({0: layer.weight})


LAYERS = {
    "Phalanx": (32,),
    "KDA": (32, 1),
    "GatedDeltaNet": (32, 1),
    "Attention": (32, 2),
    "Linear": (32, 32),
    "GatedMLP": (32, 8),
    "RMSNorm": (32,),
    "LayerNorm": (32,),
}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize(
    "bad", [np.zeros((1, 4, 31), BF16), np.zeros((1, 4, 32), I32), [1.0]], ids=["shape", "type", "list"]
)
def test_an_error_names_the_layer_and_its_own_argument(name, bad):
    layer, x = getattr(cs.nn, name)(*LAYERS[name], device="cpu"), np.zeros((1, 4, 32), BF16)
    calls = [("x", layer), ("x", layer.vjp), ("dy", layer.vjp(x)[1])]
    if name in ("Linear", "GatedMLP"):
        calls += [
            ("residual", lambda r: layer(x, residual=r)),
            ("residual", lambda r: layer.vjp(x, residual=r)),
        ]
    if hasattr(layer, "init_state"):
        calls += [("batch", layer.init_state)]
    for argument, call in calls:
        with pytest.raises((TypeError, ValueError), match=rf"^{name}(\.init_state)?: {argument} must"):
            call(bad)


@pytest.mark.parametrize("make", [cs.nn.RMSNorm, cs.nn.LayerNorm])
def test_a_float32_norm_takes_16_bit_data(make):
    y = make(2, dtype=F32, device="cpu")(np.array([-3, 3], BF16))
    assert (y.dtype, y.tolist()) == (BF16, [-1, 1])
