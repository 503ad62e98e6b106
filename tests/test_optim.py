"""AdamW against its definition, and what it promises about ties, graphs, state and the host."""

import copy
import pickle

import numpy as np
import pytest
from language_helpers import snapshot

import cuspear as cs
from cuspear.ops import dispatch


class Bag(cs.nn.Layer):
    def __init__(self, **attributes):
        vars(self).update(attributes)


def bag(device, dtype=cs.bfloat16):
    """A matrix, a float32 vector, and a packed array of odd width whose middle row has no name."""
    return Bag(
        matrix=cs.randn((70, 64), dtype=dtype, device=device, rng=0),
        vector=cs.randn(5, dtype=np.float32, device=device, rng=1),
        packed=cs.nn.Packed(
            cs.randn((6, 7), dtype=dtype, device=device, rng=2), {"top": slice(0, 2), "bottom": slice(3, 6)}
        ),
    )


def grads_for(model, seed):
    generator = np.random.default_rng(seed)
    return {
        name: cs.randn(view.shape, dtype=np.float32, device=model.device, rng=generator)
        for name, view in model.state_dict().items()
    }


def wide(tensors):
    return {name: cs.asnumpy(x, dtype=np.float64).copy() for name, x in tensors.items()}


def filled(shape, value, device, dtype=np.float32):
    return cs.asarray(np.full(shape, value), dtype=dtype, device=device)


@pytest.mark.parametrize("max_grad_norm", [None, 2.0, 1e4])
def test_steps_follow_the_definition(device, max_grad_norm):
    model = bag(device)
    optimizer = cs.optim.AdamW(model, 1.0, betas=(0.8, 0.999), eps=1e-3, max_grad_norm=max_grad_norm)
    weights, unnamed = wide(model.state_dict()), cs.asnumpy(model.packed.array)[2].copy()
    first, second = dict.fromkeys(weights, 0), dict.fromkeys(weights, 0)
    for step in range(1, 6):
        grads, lr = grads_for(model, step), 0.01 * step
        returned = optimizer.step(grads, lr=lr)
        grads = wide(grads)
        norm = np.sqrt(sum(np.sum(g**2) for g in grads.values()))
        assert (returned is None) if max_grad_norm is None else (float(returned) == pytest.approx(norm))
        for name, g in grads.items():
            g = g * min(1, (max_grad_norm or np.inf) / (norm + 1e-6))
            first[name], second[name] = 0.8 * first[name] + 0.2 * g, 0.999 * second[name] + 0.001 * g**2
            weights[name] *= 1 if name == "vector" else 1 - lr * 0.1
            root = np.sqrt(second[name] / (1 - 0.999**step))
            weights[name] -= lr * first[name] / (1 - 0.8**step) / (root + 1e-3)

    state = optimizer.state_dict()
    assert int(state["step"]) == 5
    for name, view in model.state_dict().items():
        master = cs.asnumpy(state[f"master.{name}"])
        np.testing.assert_allclose(master, weights[name], atol=2e-6)
        assert np.array_equal(cs.asnumpy(view), master.astype(view.dtype).astype(np.float32))
    assert np.array_equal(cs.asnumpy(model.packed.array)[2], unnamed)


def test_steps_below_the_precision_of_a_weight_add_up(device):
    model = Bag(w=filled(8, 1, device, cs.bfloat16))
    optimizer, grads = cs.optim.AdamW(model, 2.0**-12), {"w": filled(8, 1, device)}
    for _ in range(64):
        optimizer.step(grads)
    assert cs.asnumpy(model.w).tolist() == [1 - 2.0**-6] * 8


def test_weights_loaded_later_replace_the_masters(device):
    model = Bag(w=filled(8, 1, device, cs.bfloat16))
    optimizer = cs.optim.AdamW(model, 0.5)
    model.load_state_dict({"w": np.full(8, 4.0)})
    optimizer.step({"w": filled(8, 1, device)})
    assert cs.asnumpy(model.w).tolist() == [3.5] * 8


def test_a_tied_parameter_takes_one_step_on_the_sum_of_its_gradients(device):
    shared = filled((2, 2), 1, device)
    optimizer = cs.optim.AdamW(Bag(a=shared, b=Bag(w=shared)), 0.25, weight_decay=1.0, max_grad_norm=100.0)
    assert float(optimizer.step({"a": filled((2, 2), 1, device), "b.w": filled((2, 2), -4, device)})) == 6
    np.testing.assert_allclose(cs.asnumpy(shared), 1 - 0.25 + 0.25, atol=1e-6)
    assert sorted(optimizer.state_dict()) == ["first_moment.a", "master.a", "second_moment.a", "step"]


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_with_clipping_a_step_that_is_not_finite_changes_nothing(device, poison):
    model = bag(device)
    optimizer = cs.optim.AdamW(model, 0.1, max_grad_norm=1.0)
    before = snapshot(model), snapshot(optimizer)
    assert not np.isfinite(float(optimizer.step(grads_for(model, 0) | {"vector": filled(5, poison, device)})))
    assert (snapshot(model), snapshot(optimizer)) == before


def test_the_state_goes_through_a_file_and_resumes_with_equal_bits(device, tmp_path):
    model, resumed = bag(device), bag(device)
    optimizer, successor = (cs.optim.AdamW(m, 0.01, max_grad_norm=1.0) for m in (model, resumed))
    optimizer.step(grads_for(model, 0))
    cs.save(optimizer.state_dict(), tmp_path / "state")
    successor.load_state_dict(cs.load(tmp_path / "state"))
    resumed.load_state_dict(model.state_dict())
    for each in optimizer, successor:
        each.step(grads_for(model, 1))
    assert (snapshot(resumed), snapshot(successor)) == (snapshot(model), snapshot(optimizer))


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["copy", "pickle"]
)
def test_a_copy_of_a_model_with_its_optimiser_trains_like_the_original_and_apart_from_it(device, duplicate):
    model = bag(device)
    model.tied = model.matrix
    model.optimizer = cs.optim.AdamW(model, 0.01, max_grad_norm=1.0)
    model.optimizer.step(grads_for(model, 0))
    before, twin = (snapshot(model), snapshot(model.optimizer)), duplicate(model)
    twin.optimizer.step(grads_for(model, 1))
    assert (snapshot(model), snapshot(model.optimizer)) == before
    model.optimizer.step(grads_for(model, 1))
    assert (snapshot(twin), snapshot(twin.optimizer)) == (snapshot(model), snapshot(model.optimizer))


def test_a_parameter_that_is_replaced_by_its_like_is_followed(device):
    model = Bag(w=filled(8, 1, device))
    optimizer, old = cs.optim.AdamW(model, 0.5), model.w
    model.w = filled(8, 4, device)
    optimizer.step({"w": filled(8, 1, device)})
    assert (cs.asnumpy(old).tolist(), cs.asnumpy(model.w).tolist()) == ([1] * 8, [3.5] * 8)


def test_a_refused_state_is_named_and_changes_nothing():
    optimizer = cs.optim.AdamW(bag("cpu"), 0.01)
    before, tensors = snapshot(optimizer), {name: x + 1 for name, x in optimizer.state_dict().items()}
    with pytest.raises(ValueError, match=r"^AdamW\.load_state_dict: second_moment.top must have shape"):
        optimizer.load_state_dict(tensors | {"second_moment.top": np.ones(3)})
    assert snapshot(optimizer) == before


def test_a_graph_counts_its_steps_and_follows_the_rate(device):
    model, plain = bag(device), bag(device)
    optimizer, twin = (cs.optim.AdamW(m, 0.01, max_grad_norm=1.0) for m in (model, plain))
    grads = grads_for(model, 0)
    by_attribute = cs.capture(lambda **grads: optimizer.step(grads), **grads)
    by_argument = cs.capture(lambda lr: optimizer.step(grads, lr=lr), filled((), 0, device))
    by_number = cs.capture(lambda **grads: optimizer.step(grads, lr=0.04), **grads)
    assert int(optimizer.state_dict()["step"]) == 0
    by_attribute()
    optimizer.lr = 0.02
    by_attribute()
    by_argument(filled((), 0.03, device))
    by_number()
    for lr in 0.01, 0.02, 0.03, 0.04:
        twin.step(grads, lr=lr)
    assert (snapshot(model), snapshot(optimizer)) == (snapshot(plain), snapshot(twin))


@pytest.mark.cuda
def test_hundreds_of_tensors_take_few_launches_and_one_plan():
    model = Bag(weights=[cs.zeros((3, 40), device="cuda") for _ in range(300)])
    optimizer = cs.optim.AdamW(model, 0.01, max_grad_norm=1.0)
    optimizer.step(grads_for(model, 0))
    grads, plans = grads_for(model, 1), set(dispatch._memo)
    with cs.profiler.trace() as launches:
        optimizer.step(grads, lr=0.123)
    assert len(launches) == 11
    assert set(dispatch._memo) == plans


@pytest.mark.cuda
def test_a_step_does_not_wait_for_the_gpu():
    import cupy

    model, square = bag("cuda"), cs.zeros((8192, 8192), device="cuda")
    optimizer, grads = cs.optim.AdamW(model, 0.01, max_grad_norm=1.0), grads_for(model, 0)
    product = cs.gemm(square, square)
    optimizer.step(grads, lr=0.01)
    for _ in range(100):
        cs.gemm(square, square, out=product)
    busy = cupy.cuda.get_current_stream().record()
    optimizer.step(grads, lr=0.02)
    assert not busy.done


@pytest.mark.parametrize(
    "options, message",
    [
        ({"lr": -1}, "lr must be at least 0"),
        ({"lr": float("nan")}, "lr must be finite"),
        ({"betas": (0.9, 1.0)}, "betas must be below 1"),
        ({"betas": 0.9}, "betas must be two numbers"),
        ({"eps": 0}, "eps must be above 0"),
        ({"weight_decay": "0.1"}, "weight_decay must be a real number"),
        ({"max_grad_norm": 0}, "max_grad_norm must be above 0"),
        ({"model": {}}, "model must be a Layer"),
        ({"model": Bag()}, "must have a floating parameter"),
        ({"model": Bag(a=(square := np.eye(3)), b=square.T)}, "a and b share memory"),
    ],
)
def test_bad_settings_are_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        cs.optim.AdamW(**{"model": bag("cpu"), "lr": 0.1, **options})


def test_a_bad_step_is_refused_and_changes_nothing(device):
    model = bag(device)
    optimizer, grads = cs.optim.AdamW(model, 0.1), grads_for(model, 0)
    optimizer.step(grads)
    before = snapshot(model), snapshot(optimizer)
    for bad, lr, message in [
        ({"matrix": grads["matrix"]}, None, "missing tensors bottom, top, vector"),
        (grads | {"other": grads["top"]}, None, "unexpected tensors other"),
        (grads | {"bottom": grads["top"]}, None, r"the gradient of bottom must have shape \[3, 7\]"),
        (grads | {"top": None}, None, "the gradient of top must be an array"),
        ((1.0, grads), None, "grads must be a dict"),
        (grads, -0.1, "lr must be at least 0"),
        (grads, grads["vector"], r"lr must have shape \[1\]"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            optimizer.step(bad, lr=lr)
    assert (snapshot(model), snapshot(optimizer)) == before
    model.to(dtype=np.float32)
    with pytest.raises(ValueError, match="arrays have been replaced"):
        optimizer.step(grads)
