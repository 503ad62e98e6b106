"""The process that startup.py times: the quick start, with the clock read after each step."""

import json
import time

clock = {"Python has started": time.monotonic()}

import cuspear as cs  # noqa: E402
from cuspear.runtime.raw import synchronize  # noqa: E402

clock["import cuspear"] = time.monotonic()


def reached(step: str) -> None:
    synchronize()
    clock[step] = time.monotonic()


reached("CuPy and the GPU have started")
layer = cs.nn.Phalanx(512)
x = cs.randn((1024, 128, 512))
reached("layer and input")
y = layer(x)
reached("first result")

_, pullback = layer.vjp(x)
dy = cs.randn(y.shape)
dx, grads = pullback(dy)
reached("backward")

state = layer.init_state(batch=1024)
first, rest = layer(x[:, :100], state=state), layer(x[:, 100:], state=state)
reached("streaming")

# The last sequence again, in float64 on the CPU.
x, dy, y, dx, first, rest = (cs.asnumpy(array[-1:], dtype=float) for array in (x, dy, y, dx, first, rest))
expected, pullback = layer.to("cpu").to(dtype=float).vjp(x)
pairs = [(y, expected), (dx, pullback(dy)[0]), (first, expected[:, :100]), (rest, expected[:, 100:])]
print(
    json.dumps({"clock": clock, "errors": [abs(got - want).max() / abs(want).max() for got, want in pairs]})
)
