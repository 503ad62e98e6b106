"""Invent a sequence mixer from cuspear's ops, check it, train it beside attention, and save it."""

import tempfile
from pydoc_data.topics import topics

import numpy as np

import cuspear as cs

STEPS, BATCH, LENGTH = 100, 8, 64


class GatedConv(cs.nn.Layer):
    """out(rms_norm(conv(sigmoid(gate(x)) * value(x)))): a gate picks what a short convolution passes on."""

    def __init__(self, dim, *, width=4, dtype=cs.bfloat16, device=None, rng=None):
        rng = np.random.default_rng(rng)
        self.dim, self.width = dim, width
        # Arrays and layers among the attributes are the parameters.
        self.gate_and_value = cs.asarray(rng.normal(0, dim**-0.5, (2 * dim, dim)), dtype=dtype, device=device)
        self.taps = cs.asarray(rng.normal(0, width**-0.5, (dim, width)), dtype=dtype, device=device)
        self.out = cs.nn.Linear(dim, dim, bias=False, dtype=dtype, device=device, rng=rng)

    def __call__(self, x, *, state=None, cu_seqlens=None):
        picked = cs.linear(x, self.gate_and_value, activation="sigmoid", gated=True)
        history = None if state is None else state.history
        mixed = cs.causal_conv1d(picked, self.taps, state=history, cu_seqlens=cu_seqlens)
        return self.out(cs.rms_norm(mixed))

    def vjp(self, x, *, cu_seqlens=None):
        """The same chain, with the pullback of each step called in reverse."""
        picked, pull_gate = cs.linear_vjp(x, self.gate_and_value, activation="sigmoid", gated=True)
        mixed, pull_conv = cs.causal_conv1d_vjp(picked, self.taps, cu_seqlens=cu_seqlens)
        normed, pull_norm = cs.rms_norm_vjp(mixed)
        y, pull_out = self.out.vjp(normed)

        def pullback(dy):
            dnormed, out_grads = pull_out(dy)
            conv = pull_conv(pull_norm(dnormed).x)
            gate = pull_gate(conv.x)
            return gate.x, {
                "gate_and_value": gate.weight,
                "taps": conv.weight,
                **cs.nn.prefixed("out", out_grads),
            }

        return y, pullback

    def init_state(self, batch, max_length=None):
        shape = (batch, self.dim, self.width - 1)
        return cs.State(history=cs.zeros(shape, dtype=self.dtype, device=self.device))


def main():
    cs.testing.check_layer(GatedConv(64, rng=0))
    print("GatedConv passes the checks of its gradients, streaming and packing.")

    model = cs.models.LanguageModel(256, 64, [(GatedConv, {"width": 6}), "attention"], rng=0)
    optimizer = cs.optim.AdamW(model, 3e-3, max_grad_norm=1.0)
    text, rng = np.frombuffer("\n".join(topics.values()).encode(), np.uint8), np.random.default_rng(0)
    for step in range(STEPS + 1):
        tokens = text[rng.integers(len(text) - LENGTH, size=(BATCH, 1)) + np.arange(LENGTH + 1)]
        loss, grads = model.loss_and_grads(tokens[:, :-1], tokens[:, 1:])
        optimizer.step(grads)
        if step % 20 == 0:
            print(f"step {step:3}: loss {float(loss):.3f}")

    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        # A checkpoint holds no code, so the class is handed back.
        loaded = cs.models.LanguageModel.from_pretrained(folder, mixers=[GatedConv])
    before, after = (float(m.loss(tokens[:, :-1], tokens[:, 1:])) for m in (model, loaded))
    print(f"The loss is {before:.5f} before saving and {after:.5f} after loading.")


if __name__ == "__main__":
    main()
