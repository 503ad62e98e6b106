"""nn.KDA and nn.GatedDeltaNet: the goldens, loading, streaming, packing and graphs."""

from itertools import pairwise

import numpy as np
import pytest
from array_helpers import DATA, assert_close, assert_same, assert_same_state, fetch, put
from kda_helpers import (
    assert_rms_close,
    in_chunks,
    kda_device,  # noqa: F401
    random,
)

import cuspear as cs
from cuspear.dtypes import BF16, F32, F64
from cuspear.ops.dispatch import dry_run
from cuspear.runtime.target import Target

PREFIXES = {"kimi": "model.layers.0.self_attn.", "glm5": "model.language_model.layers.0.self_attn."}
MODELS = [*PREFIXES, "qwen"]
# Of the largest value. In bfloat16, transformers itself is 0.005 from its float32 result.
TOLERANCES = {F32: 1e-5, BF16: 0.01}


def golden(model, device="cpu", dtype=F32):
    """A loaded layer, its input and the expected output."""
    if model == "qwen":
        tensors = cs.load(DATA / "gated_deltanet.safetensors")
        layer = cs.nn.GatedDeltaNet(32, 4, key_heads=2, head_dim=64, dtype=dtype, device=device)
        layer.load_state_dict(tensors, prefix="linear_attn.")
        return layer, put(device, tensors["x"], dtype), tensors["out"]
    tensors = cs.load(DATA / "kda.safetensors")
    layer = cs.nn.KDA(64, 2, lower_bound=-5 if model == "glm5" else None, dtype=dtype, device=device)
    layer.load_state_dict(tensors, prefix=PREFIXES[model])
    return layer, put(device, tensors[f"{model}.x"], dtype), tensors[f"{model}.out"]


@pytest.mark.parametrize("model", MODELS)
def test_goldens_in_bfloat16(kda_device, model):  # noqa: F811
    layer, x, expected = golden(model, kda_device, BF16)
    assert_close(layer(x), expected, TOLERANCES[BF16])


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize("model", MODELS)
def test_goldens_in_one_call_and_in_chunks_and_steps(device, model, dtype):
    layer, x, expected = golden(model, device, dtype)
    whole, pieces = layer.init_state(len(x)), layer.init_state(len(x))
    assert_close(layer(x, state=whole), expected, TOLERANCES[dtype])
    edges = [0, 1, 2, 4, 4, 30, *range(31, 37), x.shape[1]]
    assert_close(in_chunks(lambda part: layer(x[:, part], state=pieces), edges), expected, TOLERANCES[dtype])
    for got, wanted in zip(pieces.arrays(), whole.arrays(), strict=True):
        assert_rms_close(got, wanted)


@pytest.mark.parametrize(("dtype", "tolerance"), [(F32, 1e-5), (BF16, 0.02)], ids=str)
@pytest.mark.parametrize("model", PREFIXES)
def test_golden_gradients(device, model, dtype, tolerance):
    layer, x, expected = golden(model, device, dtype)
    wanted = cs.load(DATA / "kda_gradients.safetensors")
    y, pullback = layer.vjp(x)
    dx, grads = pullback(put(device, wanted[f"{model}.dout"]))
    assert_close(y, expected, tolerance)
    for name, gradient in {"dx": dx, "dA_log": grads["A_log"], "ddt_bias": grads["dt_bias"]}.items():
        assert_close(gradient, wanted[f"{model}.{name}"], tolerance)


@pytest.mark.parametrize("model", ["glm5", "qwen"])
def test_packed_sequences_are_independent(device, model):
    layer, x, _ = golden(model, device)
    x, edges = x[:1, :37], [0, 1, 1, 20, 37]
    packed, separate = layer.init_state(4), layer.init_state(4)
    for _ in range(2):  # The second time from states that are not zero.
        y = layer(x, state=packed, cu_seqlens=edges)
        for row, (start, end) in enumerate(pairwise(edges)):
            alone = layer(x[:, start:end], state=separate[row : row + 1])
            assert_close(y[:, start:end], alone, TOLERANCES[F32])
    assert_close(packed.recurrent, separate.recurrent, TOLERANCES[F32])


@pytest.mark.parametrize("model", ["glm5", "qwen"])
def test_a_graph_replays_decode_steps(device, model):
    layer, x, _ = golden(model, device, BF16)
    eager = layer.init_state(len(x))
    layer(x[:, :20], state=eager)
    replayed = eager.copy()
    step = cs.capture(layer, x[:, :1], state=replayed)
    for t in range(20, 25):
        assert_same(step(x[:, t : t + 1]), layer(x[:, t : t + 1], state=eager))
    assert_same_state(replayed, eager)


@pytest.mark.parametrize("conv_width", [1, 9])
def test_steps_of_other_widths_on_a_state_with_values_first(device, conv_width):
    layer = cs.nn.KDA(24, 3, head_dim=64, conv_width=conv_width, dtype=F32, device=device, rng=0)
    x, state = put(device, random((2, 12, 24))), layer.init_state(2)
    state.recurrent = state.recurrent.swapaxes(2, 3)
    assert_close(in_chunks(lambda part: layer(x[:, part], state=state), range(13)), layer(x), TOLERANCES[F32])


@pytest.mark.parametrize("batch", [1, 200])
@pytest.mark.parametrize("make", [cs.nn.KDA, cs.nn.GatedDeltaNet])
def test_a_decode_step_is_one_launch_between_two_projections(make, batch):
    layer = make(64, 2, device="cpu")
    with dry_run(Target()) as plans:
        layer(np.empty((batch, 1, 64), BF16), state=layer.init_state(batch))
    assert [len(plan.launches) for plan in plans] == [1, 1, 1]


def live_spelling(tensors):
    """As the `state_dict()` of a live transformers model has them."""
    live = dict(tensors)
    live["conv1d.weight"] = np.concatenate([live.pop(f"{name}_conv1d.weight") for name in "qkv"])
    for name in ("f_a_proj.weight", "f_b_proj.weight", "A_log", "dt_bias"):
        live[f"forget_gate.{name}"] = live.pop(name)
    return live


def test_both_spellings_load_even_inside_another_layer():
    class Block(cs.nn.Layer):
        def __init__(self):
            self.mixers = [cs.nn.KDA(64, 2, dtype=F32, device="cpu")]

    expected, block = golden("kimi")[0].state_dict(), Block()
    live = live_spelling(expected | {"A_log": expected["A_log"].reshape(1, 1, 2, 1)})
    block.load_state_dict(cs.nn.prefixed("model.mixers.0", live), prefix="model.")
    for name, tensor in block.mixers[0].state_dict().items():
        assert_same(tensor, expected[name])


def test_a_refused_checkpoint_changes_nothing():
    layer, given = cs.nn.KDA(64, 2, device="cpu"), golden("kimi")[0].state_dict()
    before, live = {name: x.copy() for name, x in layer.state_dict().items()}, live_spelling(given)
    faults = {
        "conv1d.weight and k_conv1d.weight are two spellings": live
        | {"k_conv1d.weight": given["k_conv1d.weight"]},
        "forget_gate.A_log and A_log are two spellings": live | {"A_log": given["A_log"]},
        r"conv1d.weight must have shape \[768, 1, 4\]": live | {"conv1d.weight": given["q_conv1d.weight"]},
        r"A_log must have shape \[2\]": given | {"A_log": np.zeros((2, 1))},
        "unexpected tensors g_b_proj.bias": given | {"g_b_proj.bias": np.zeros(256)},
    }
    for message, tensors in faults.items():
        with pytest.raises(ValueError, match=f"^KDA.load_state_dict: {message}"):
            layer.load_state_dict(tensors)
    for name, tensor in layer.state_dict().items():
        assert_same(tensor, before[name])


def test_decay_and_convolution_parameters_stay_float32():
    layer, x, expected = golden("glm5")
    wide = {name for name, tensor in layer.to(dtype=BF16).state_dict().items() if tensor.dtype == F32}
    assert wide == {"A_log", "dt_bias", "q_conv1d.weight", "k_conv1d.weight", "v_conv1d.weight"}
    layer = golden("glm5")[0].to(dtype=F64)
    assert_close(layer(x.astype(F64), state=layer.init_state(1)), expected, 1e-6)


@pytest.mark.parametrize("make", [cs.nn.KDA, cs.nn.GatedDeltaNet])
def test_a_seed_gives_one_layer_and_empty_inputs_work(device, make):
    first, second = (make(16, 2, head_dim=8, dtype=F32, device=device, rng=5) for _ in range(2))
    x = put(device, random((2, 9, 16)))
    assert_same(first(x), second(x))
    assert fetch(first(x)).std() > 1e-3
    assert first(x[:, :0], state=first.init_state(2)).shape == (2, 0, 16)
    assert first(x[:0]).shape == (0, 9, 16)


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (cs.nn.KDA, {"conv_width": 10}, "conv_width must be from 1 to 9, got 10"),
        (cs.nn.KDA, {"lower_bound": 0}, "lower_bound .* must be negative"),
        (cs.nn.KDA, {"head_dim": 0}, "head_dim must be at least 1"),
        (cs.nn.GatedDeltaNet, {"key_heads": 3}, "key_heads must divide the 4 heads, got 3"),
        (cs.nn.GatedDeltaNet, {"eps": -1}, "eps must be at least 0"),
    ],
)
def test_bad_options(make, options, message):
    with pytest.raises(ValueError, match=f"^{make.__name__}: {message}"):
        make(16, 4, device="cpu", **options)


@pytest.mark.parametrize("make", [cs.nn.KDA, cs.nn.GatedDeltaNet])
def test_bad_calls_leave_the_state_alone(make):
    layer, x = make(16, 2, head_dim=8, device="cpu"), np.ones((2, 3, 16), BF16)
    state = layer.init_state(2)
    calls = {
        r"x must have shape \[B, T, 16\]": lambda: layer(x[0], state=state),
        "x must be bfloat16": lambda: layer(x.astype(F32), state=state),
        r"state.conv must have shape \[1, 48, 3\]": lambda: layer(x[:1], state=state),
        "state.recurrent must have shape": lambda: layer(
            x, state=cs.State(conv=state.conv, recurrent=state.conv)
        ),
        "state must come from": lambda: layer(x, state=cs.swr_state(2, 2, device="cpu")),
        "cu_seqlens must start with 0": lambda: layer(x[:1], state=state, cu_seqlens=[0, 2, 4]),
    }
    for message, call in calls.items():
        with pytest.raises((TypeError, ValueError), match=f"^{make.__name__}: {message}"):
            call()
    assert not any(array.any() for array in state.arrays())
