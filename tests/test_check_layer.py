"""`check_layer` passes every mixer, and names each fault that is planted in a user's own."""

import inspect

import numpy as np
import pytest
from array_helpers import draw, fetch, put

import cuspear as cs
from cuspear.dtypes import BF16, F32, F64

MIXERS = {
    "Phalanx": lambda **place: cs.nn.Phalanx(64, kv_heads=2, **place),
    "Attention": lambda **place: cs.nn.Attention(64, 4, kv_heads=2, head_dim=64, **place),
    "Attention, window": lambda **place: cs.nn.Attention(64, 1, window=9, rope_theta=None, **place),
    "KDA": lambda **place: cs.nn.KDA(32, 2, head_dim=64, **place),
    "KDA, bounded": lambda **place: cs.nn.KDA(32, 1, lower_bound=-5, **place),
    "GatedDeltaNet": lambda **place: cs.nn.GatedDeltaNet(32, 6, key_heads=2, head_dim=64, **place),
}


@pytest.mark.parametrize("name", MIXERS)
def test_every_mixer_passes(device, name):
    cs.testing.check_layer(MIXERS[name](device=device, rng=0), tokens=40 if device == "cpu" else 83)


def test_a_gradient_that_is_small_by_chance_is_no_fault():
    # With these 83 tokens packed, A_log's one gradient is -0.86, and is about 7 for most other dy.
    cs.testing.check_layer(MIXERS["KDA, bounded"](device="cpu", rng=0))


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["Phalanx", "Attention", "KDA", "GatedDeltaNet"])
def test_every_mixer_passes_in_float32(name):
    cs.testing.check_layer(MIXERS[name](dtype=F32, device="cuda", rng=0), tokens=40)


@pytest.mark.parametrize("name", ["Phalanx", "Attention", "KDA", "GatedDeltaNet"])
@pytest.mark.parametrize("shape", [(0, 5), (2, 0)], ids=str)
def test_no_tokens_give_gradients_of_zero(device, name, shape):
    layer = MIXERS[name](device=device, rng=0)
    x = cs.zeros((*shape, layer.dim), device=device)
    dx, grads = layer.vjp(x)[1](x)
    assert dx.shape == x.shape and grads.keys() == layer.state_dict().keys()
    assert not any(fetch(gradient).any() for gradient in grads.values())


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["Phalanx", "Attention", "KDA", "GatedDeltaNet"])
def test_a_graph_gives_the_bits_of_a_plain_training_step(name):
    layer = MIXERS[name](device="cuda", rng=0)

    def step(x):
        dx, grads = layer.vjp(x, cu_seqlens=[0, 30, 300])[1](x)
        return [dx, *grads.values()]

    x = cs.randn((1, 300, layer.dim), device="cuda", rng=1)
    for replayed, plain in zip(cs.capture(step, x)(x), step(x), strict=True):
        assert np.array_equal(fetch(replayed), fetch(plain))


@pytest.mark.parametrize("name", MIXERS)
def test_later_tokens_change_no_bit_of_earlier_results(device, name):
    layer = MIXERS[name](device=device, rng=0)
    x, other = (draw(1, 64, layer.dim, dtype=BF16, seed=seed) for seed in range(2))
    other = np.concatenate([x[:, :5], 8 * other[:, 5:]], axis=1)
    for call in (layer, lambda x: layer(x, state=layer.init_state(1, 64)), lambda x: layer.vjp(x)[0]):
        first, second = (fetch(call(put(device, values, BF16))) for values in (x, other))
        assert np.array_equal(first[:, :5], second[:, :5])


@pytest.mark.parametrize("name", MIXERS)
@pytest.mark.parametrize("clean", [np.s_[:, :21], np.s_[:, 21:]], ids=["first", "second"])
def test_nan_does_not_leak_between_packed_sequences(device, name, clean):
    layer, cu_seqlens = MIXERS[name](device=device, rng=0), [0, 21, 40]

    def results(values):
        x = put(device, values, BF16)
        y, pullback = layer.vjp(x, cu_seqlens=cu_seqlens)
        streamed = layer(x, state=layer.init_state(2, 21), cu_seqlens=cu_seqlens)
        return np.stack(
            [fetch(z)[clean] for z in (layer(x, cu_seqlens=cu_seqlens), streamed, y, pullback(x)[0])]
        )

    x = draw(1, 40, layer.dim)
    poisoned = np.full_like(x, np.nan)
    poisoned[clean] = x[clean]
    assert np.array_equal(results(poisoned), results(x))


def test_every_layer_has_a_vjp():
    layers = [x for _, x in inspect.getmembers(cs.nn, inspect.isclass) if issubclass(x, cs.nn.Layer)]
    assert [layer for layer in layers if not hasattr(layer, "vjp")] == [cs.nn.Layer]


class ConvMixer(cs.nn.Layer):
    """A user's own mixer, with room for a fault."""

    def __init__(self, fault=None, dtype=BF16, device="cpu"):
        self.dim, self.fault = 8, fault
        self.taps = cs.randn((8, 4), dtype=dtype, device=device, rng=0)

    def __call__(self, x, *, state=None, cu_seqlens=None):
        past = None if state is None or self.fault == "forgets its state" else state.past
        if self.fault == "forgets its state when packed" and cu_seqlens is not None:
            past = None
        if self.fault == "ignores packing" and state is None:
            cu_seqlens = None
        return cs.causal_conv1d(x, self.taps, activation="silu", state=past, cu_seqlens=cu_seqlens)

    def vjp(self, x, *, cu_seqlens=None):
        fault = self.fault
        activation = None if fault == "trains another function" else "silu"
        cu_seqlens = None if fault == "ignores packing in vjp" else cu_seqlens
        y, pull = cs.causal_conv1d_vjp(x, self.taps, activation=activation, cu_seqlens=cu_seqlens)

        def pullback(dy):
            dx, dtaps, _, _ = pull(dy)
            if fault == "one wrong element of dx":
                dx[1, 5, 3] *= 2
            if fault == "dtaps 1% too large" or (fault == "wrong only in 16 bits" and x.dtype == BF16):
                dtaps *= 1.01 if "1%" in fault else 1.1
            if fault == "NaN":
                dtaps[0, 0] = np.nan
            if fault == "overwrites dy":
                dy[...] = dx
            dtaps = {
                "transposed": dtaps.T,
                "rounded": cs.asarray(dtaps, dtype=x.dtype, device=self.device),
            }.get(fault, dtaps)
            return dx, {"weight" if fault == "wrong name" else "taps": dtaps}

        return y, pullback

    def init_state(self, batch, max_length=None):
        past = cs.zeros((batch, 8, 3), dtype=self.dtype, device=self.device)
        return past if self.fault == "raises" else cs.State(past=past)


def test_a_users_own_mixer_passes(device):
    cs.testing.check_layer(ConvMixer(device=device))


def test_the_layer_is_left_as_it_was():
    layer = ConvMixer(dtype=F64)
    layer.taps.flags.writeable, taps = False, layer.taps
    cs.testing.check_layer(layer, tokens=8)
    assert layer.taps is taps


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("one wrong element of dx", "gradients, in float64 on cpu: the gradient of x gives a slope of"),
        ("dtaps 1% too large", r'gradients, .*: grads\["taps"\] gives a slope of'),
        ("trains another function", "gradients, .*: vjp's differs from the call's"),
        ("NaN", r'gradients, .*: grads\["taps"\] holds NaN'),
        ("transposed", r"gradients, .* must be float64 \[8, 4\], got float64 \[4, 8\]"),
        ("wrong name", "gradients, .* only one of them has taps, weight"),
        ("overwrites dy", "gradients, .* overwrites its argument"),
        ("rounded", "precision, in bfloat16 on cpu: .* must be float32"),
        ("wrong only in 16 bits", r'precision, in bfloat16 on cpu: .* grads\["taps"\] by 0.1'),
        ("forgets its state", "streaming, .*: tokens 1 to 1"),
        ("raises", "streaming, .*: AttributeError at test_check_layer.py"),
        ("ignores packing", "packing, in float64 on cpu: sequences packed by"),
        ("ignores packing in vjp", "packing, .*: in vjp, sequences packed by"),
        ("forgets its state when packed", "packing, .*: with a state, sequences packed by"),
    ],
)
def test_a_planted_fault_is_named(fault, message):
    with pytest.raises(AssertionError, match=f"^ConvMixer fails the check of {message}"):
        cs.testing.check_layer(ConvMixer(fault))


def test_bad_arguments_are_refused_by_name():
    with pytest.raises(TypeError, match=r"^check_layer: layer must be a cs.nn.Layer"):
        cs.testing.check_layer(put("cpu", [1.0]))
    with pytest.raises(
        TypeError, match=r"^check_layer: dim, which defaults to layer.dim, must be an integer"
    ):
        cs.testing.check_layer(cs.nn.Linear(4, 4, device="cpu"))
    with pytest.raises(ValueError, match=r"^check_layer: tokens must be at least 8"):
        cs.testing.check_layer(ConvMixer(), tokens=7)
