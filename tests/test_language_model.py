"""LanguageModel: its logits, its gradients, streaming, packing and bad input."""

from itertools import pairwise

import numpy as np
import pytest
from array_helpers import fetch
from language_helpers import DIM, HYBRID, VOCAB, Smoother, batch, small_model, snapshot, train

import cuspear as cs
from cuspear.testing.oracle import rms_error

EVERY_KIND = [*HYBRID, (Smoother, {"width": 3})]
EDGES = [0, 5, 5, 6, 24]
PARTS = [np.s_[:, start:end] for start, end in pairwise(EDGES) if start < end]
BF16_TOLERANCE = 0.05  # The RMS error over the RMS value, after the roundings of five layers.


def exact_twin(model, layers, **options):
    twin = small_model(layers, dtype=np.float64, **options)
    twin.load_state_dict(model.state_dict())
    return twin


@pytest.mark.parametrize("tied", [False, True])
def test_the_logits_are_those_of_the_formula(tied):
    model, (ids, targets) = small_model(EVERY_KIND, dtype=np.float64, tie_embeddings=tied), batch()
    weights = model.state_dict()
    for name, view in weights.items():
        if "norm" in name:
            view[...] = np.random.default_rng(len(name)).uniform(0.5, 1.5, view.shape)

    def norm(x, name):
        return x / np.sqrt(np.mean(x**2, -1, keepdims=True) + 1e-5) * weights[f"model.{name}.weight"]

    x = weights["model.embed_tokens.weight"][ids]
    for index, block in enumerate(model.model.layers):
        x = x + block.self_attn(norm(x, f"layers.{index}.input_layernorm"))
        h = norm(x, f"layers.{index}.post_attention_layernorm")
        gate, up, down = (
            weights[f"model.layers.{index}.mlp.{n}_proj.weight"].T for n in ("gate", "up", "down")
        )
        x = x + (h @ gate / (1 + np.exp(-h @ gate)) * (h @ up)) @ down
    logits = norm(x, "norm") @ weights["model.embed_tokens.weight" if tied else "lm_head.weight"].T

    assert ("lm_head.weight" in weights) != tied
    np.testing.assert_allclose(model(ids.tolist()), logits, atol=1e-12)
    chosen = np.take_along_axis(logits, targets[..., None], -1)[..., 0]
    assert model.loss(ids, targets) == pytest.approx(np.mean(np.log(np.exp(logits).sum(-1)) - chosen))


@pytest.mark.parametrize("tied, cu_seqlens", [(False, None), (True, EDGES)])
def test_the_gradients_agree_with_finite_differences(tied, cu_seqlens):
    model = small_model(EVERY_KIND, dim=16, mlp_dim=8, dtype=np.float64, tie_embeddings=tied)
    ids, targets = batch(rows=1)
    targets = np.where(np.arange(24) == 4, -100, targets)
    loss, grads = model.loss_and_grads(ids, targets, cu_seqlens=cu_seqlens)
    assert loss == pytest.approx(model.loss(ids, targets, cu_seqlens=cu_seqlens), rel=1e-12)
    assert grads.keys() == model.state_dict().keys()
    generator, step = np.random.default_rng(0), 1e-6
    for name, view in model.state_dict().items():
        kept, direction, losses = view.copy(), generator.standard_normal(view.shape), []
        for sign in (1, -1):
            view[...] = kept + sign * step * direction
            losses.append(model.loss(ids, targets, cu_seqlens=cu_seqlens))
        view[...] = kept
        slope = (losses[0] - losses[1]) / (2 * step)
        assert np.vdot(grads[name], direction) == pytest.approx(slope, rel=1e-5, abs=1e-8), name


@pytest.mark.parametrize("cu_seqlens", [None, EDGES])
def test_bfloat16_gradients_agree_with_float64_and_repeat(device, cu_seqlens):
    model, arguments = small_model(EVERY_KIND, device=device, tie_embeddings=True), batch(rows=1)
    twin = exact_twin(model, EVERY_KIND, tie_embeddings=True)
    (loss, grads), (_, again), (exact_loss, exact) = (
        m.loss_and_grads(*arguments, cu_seqlens=cu_seqlens) for m in (model, model, twin)
    )
    assert (loss.shape, loss.dtype) == ((), np.float32)
    assert float(loss) == pytest.approx(exact_loss, rel=2e-3)
    for name, grad in grads.items():
        assert grad.dtype == np.float32
        assert np.array_equal(fetch(grad), fetch(again[name])), name
        if grad.size > 1:  # A single sum can cancel to nearly nothing.
            assert rms_error(fetch(grad), exact[name]) < 2 * BF16_TOLERANCE, name


def test_streaming_and_last_only_give_the_logits_of_one_call(device):
    model, (ids, _) = small_model(EVERY_KIND, device=device), batch()
    exact, state = exact_twin(model, EVERY_KIND)(ids), model.init_state(2, 24)
    streamed = np.hstack([fetch(model(ids[part], state=state)) for part in PARTS])
    for logits, wanted in (model(ids), exact), (streamed, exact), (model(ids, last_only=True), exact[:, -1:]):
        assert logits.shape == wanted.shape
        assert rms_error(fetch(logits), wanted) < BF16_TOLERANCE


def test_packed_documents_are_independent(device):
    model, (ids, _) = small_model(EVERY_KIND, device=device), batch(rows=1)
    twin = exact_twin(model, EVERY_KIND)
    alone = [twin(ids[part]) for part in PARTS]
    assert rms_error(fetch(model(ids, cu_seqlens=EDGES)), np.hstack(alone)) < BF16_TOLERANCE
    on_device = cs.asarray(EDGES, device=device)
    last = fetch(model(ids, state=model.init_state(4, 24), cu_seqlens=on_device, last_only=True))
    assert last.shape == (4, 1, VOCAB)
    assert not last[1].any()
    assert rms_error(last[[0, 2, 3]], np.vstack([logits[:, -1:] for logits in alone])) < BF16_TOLERANCE


def test_it_learns_a_batch_by_heart(device):
    model = small_model(["phalanx", "kda", "attention"], device=device)
    losses = train(model, cs.optim.AdamW(model, 3e-3, max_grad_norm=1.0), [0] * 25)
    assert losses[0] > 3.5
    assert losses[-1] < 0.3


def test_a_captured_step_trains_like_plain_calls(device):
    plain, captured = (small_model(["phalanx", "kda", "attention"], device=device) for _ in range(2))
    optimizer = cs.optim.AdamW(captured, 3e-3, max_grad_norm=1.0)

    def step(ids, targets):
        loss, grads = captured.loss_and_grads(ids, targets)
        optimizer.step(grads)
        return loss

    graph = cs.capture(step, *(cs.asarray(part, device=device) for part in batch()))
    losses = [float(graph(*batch(seed=seed))) for seed in range(3)]
    assert losses == train(plain, cs.optim.AdamW(plain, 3e-3, max_grad_norm=1.0), range(3))
    assert snapshot(captured) == snapshot(plain)


@pytest.mark.parametrize(
    "entry, heads, wanted",
    [
        ("kda", None, (1, 64)),
        ("attention", 4, (4, 16)),
        (("gated_deltanet", {"heads": 2}), 4, (2, 32)),
        (("attention", {"head_dim": 8}), None, (8, 8)),
        (("kda", {"head_dim": 8}), 3, (3, 8)),
        ("phalanx", 2, (4, 16)),
        ((cs.nn.KDA, {"heads": 2}), 4, (2, 128)),
    ],
)
def test_heads_are_filled_in(entry, heads, wanted):
    mixer = small_model([entry], heads=heads).model.layers[0].self_attn
    assert (mixer.heads, mixer.head_dim) == wanted


@pytest.mark.parametrize(
    "layers, options, message",
    [
        ("attention", {}, "layers must be a list"),
        ([], {}, "at least one mixer"),
        (["kda", "mamba"], {}, r"layers\[1\].*'gated_deltanet' or 'attention', got 'mamba'"),
        ([(dict, {})], {}, r"layers\[0\]: must be a name"),
        ([("kda", {"window": 4})], {}, r"layers\[0\].*window"),
        ([("kda", {"dtype": np.float32})], {}, "dtype comes from the model"),
        (["attention"], {"heads": 5}, f"heads must divide dim, {DIM}"),
        (["attention"], {"mlp_dim": 0}, "mlp_dim must be at least 1"),
    ],
)
def test_a_bad_architecture_is_refused(layers, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        small_model(layers, **options)


@pytest.mark.parametrize(
    "ids, options, message",
    [
        ([1, 2], {}, r"input_ids must have shape \[B, T\]"),
        ([[1, 2], [3]], {}, "equally long"),
        ([[1.0], [2.0]], {}, "input_ids must hold integers"),
        ("text", {}, "input_ids must be"),
        ([[1], [VOCAB]], {}, "^LanguageModel: input_ids must be from 0 to 49, got 1 to 50"),
        ([[1], [-1]], {}, "-1"),
        ([[1]], {}, "a row for each of the 1 sequences, got 2"),
        ([[1, 2]], {"cu_seqlens": [0, 1, 3]}, "cu_seqlens must start with 0"),
        ([[], []], {"last_only": True}, "last_only needs a token"),
    ],
)
def test_bad_input_is_refused_before_the_state_moves(ids, options, message):
    model = small_model(["phalanx", "attention"])
    state = model.init_state(2, 8)
    with pytest.raises((TypeError, ValueError), match=message):
        model(ids, state=state, **options)
    assert not any(fetch(array).any() for array in state.arrays())


@pytest.mark.parametrize(
    "other",
    [
        ["phalanx"],
        ["phalanx", "kda", EVERY_KIND[-1]],
        ["phalanx", ("attention", {"heads": 2}), EVERY_KIND[-1]],
        ["phalanx", "attention", "phalanx"],
    ],
    ids=["fewer layers", "another mixer", "other heads", "not the user's mixer"],
)
def test_another_models_state_is_refused_before_it_moves(device, other):
    model = small_model(["phalanx", "attention", EVERY_KIND[-1]], device=device)
    model([[1]], state=model.init_state(1, 8))
    state = small_model(other, device=device).init_state(1, 8)
    with pytest.raises(
        (TypeError, ValueError), match=r"^LanguageModel: state must come from this model's init_state"
    ):
        model([[1]], state=state)
    assert not any(fetch(array).any() for array in state.arrays())


@pytest.mark.parametrize("kind", ["attention", type("OwnAttention", (cs.nn.Attention,), {})])
def test_states_with_and_without_a_max_length_serve_side_by_side(device, kind):
    model = small_model([(kind, {"heads": 1, "window": 4})], device=device, dtype=np.float32)
    ids, states = batch(tokens=6)[0], [model.init_state(2), model.init_state(2, 6)]
    for part in np.s_[:, :5], np.s_[:, 5:]:
        for state in states:
            assert rms_error(fetch(model(ids[part], state=state)), fetch(model(ids))[part]) < 1e-5


def test_bad_targets_are_refused():
    model = small_model(["phalanx"])
    with pytest.raises(ValueError, match=r"targets must have shape \[1, 2\]"):
        model.loss_and_grads([[1, 2]], [[2]])
    with pytest.raises(
        ValueError, match=r"^LanguageModel\.loss: targets other than -100 must be from 0 to 49"
    ):
        model.loss([[1, 2]], [[2, VOCAB]])
