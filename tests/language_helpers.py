"""What the tests of language models share."""

import numpy as np

import cuspear as cs

VOCAB, DIM = 50, 64
HYBRID = ["phalanx", "kda", "gated_deltanet", "attention"]


class Smoother(cs.nn.Layer):
    """A user's mixer, which has the public interface and nothing more."""

    def __init__(self, dim, *, width, dtype, device, rng):
        self.dim, self.width = dim, width
        self.taps = cs.randn((dim, width), dtype=dtype, device=device, rng=rng)

    def __call__(self, x, *, state=None, cu_seqlens=None):
        history = None if state is None else state.history
        return cs.causal_conv1d(x, self.taps, state=history, cu_seqlens=cu_seqlens)

    def vjp(self, x, *, cu_seqlens=None):
        y, pull = cs.causal_conv1d_vjp(x, self.taps, cu_seqlens=cu_seqlens)

        def pullback(dy):
            d = pull(dy)
            return d.x, {"taps": d.weight}

        return y, pullback

    def init_state(self, batch, max_length=None):
        shape = (batch, self.dim, self.width - 1)
        return cs.State(history=cs.zeros(shape, dtype=self.dtype, device=self.device))


def small_model(layers=HYBRID, *, dim=DIM, device="cpu", rng=0, **options):
    return cs.models.LanguageModel(VOCAB, dim, layers, device=device, rng=rng, **options)


def batch(rows=2, tokens=24, seed=0):
    """Inputs and their targets."""
    ids = np.random.default_rng(seed).integers(VOCAB, size=(rows, tokens + 1))
    return ids[:, :-1], ids[:, 1:]


def snapshot(owner):
    """The bytes of everything in a `state_dict`."""
    return {name: cs.asnumpy(view).tobytes() for name, view in owner.state_dict().items()}


def train(model, optimizer, seeds):
    """A step on the batch of each seed. Returns the losses."""
    losses = []
    for seed in seeds:
        loss, grads = model.loss_and_grads(*batch(seed=seed))
        optimizer.step(grads)
        losses.append(float(loss))
    return losses
