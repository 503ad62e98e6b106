"""A Phalanx layer forward, backward and streaming: on the GPU, or else on the CPU at a smaller size."""

import numpy as np

import cuspear as cs

layer = cs.nn.Phalanx(512, rng=0)  # bfloat16 weights, on the GPU if there is one.
if layer.device == "cpu":
    batch, place = 4, "the CPU, at a smaller size"
else:
    batch, place = 1024, f"the GPU ({cs.device_info(layer.device).name})"
print(f"Running on {place}.")

x = cs.randn((batch, 128, 512), rng=1)  # [batch, tokens, dim]
y = layer(x)
print(f"forward:   y is {y.dtype} {y.shape}, in {cs.profiler.measure(layer, x).ms:.3g} ms")

# Training needs no autograd engine: the pullback maps the gradient of y to those of x and the parameters.
_, pullback = layer.vjp(x)
dx, grads = pullback(cs.randn(y.shape, rng=2))
print(f"backward:  dx is {dx.dtype} {dx.shape}")
for name, gradient in grads.items():
    print(f"           {name} is {gradient.dtype} {gradient.shape}")

# The state is updated in place, so a sequence can arrive in chunks of any length.
state = layer.init_state(batch)
chunks = [layer(x[:, :100], state=state), layer(x[:, 100:], state=state)]
whole, streamed = cs.asnumpy(y), np.concatenate([cs.asnumpy(chunk) for chunk in chunks], axis=1)
difference = np.abs(streamed - whole).max() / np.abs(whole).max()
print(f"streaming: 100 + 28 tokens differ from one call by {difference:.1e} of the largest value")
