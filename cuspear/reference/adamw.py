"""AdamW with master weights and clipping. With g the clipped gradient and w the master weight:

m += (1 - beta1) (g - m);    v += (1 - beta2) (g^2 - v)
w -= rate (weight_decay w + m' / (sqrt(v') + eps)),    m' = m / (1 - beta1^step),    v' = v / (1 - beta2^step)
"""

import numpy as np

from cuspear.adamw_layout import Settings
from cuspear.dtypes import Array

NORM_EPS = 1e-6


def adamw(state: Array, step: Array, rate: Array, settings: Settings, **tensors: Array) -> Array:
    """Update the parameters, `state` [3, length] (w, m and v) and `step`. With clipping, return the norm."""
    entries = settings.unpack(tensors)
    grads = [sum(np.asarray(part, state.dtype) for part in parts) for _, parts, _ in entries]
    norm, scale = None, 1.0
    if settings.max_grad_norm is not None:
        norm = np.sqrt(np.sum([np.square(grad).sum() for grad in grads], dtype=state.dtype))
        if not np.isfinite(norm):
            return norm
        scale = min(settings.max_grad_norm / (float(norm) + NORM_EPS), 1.0)

    step += 1
    first_correction, second_correction = (1 / (1 - beta ** int(step)) for beta in settings.betas)
    for (parameter, _, start), grad in zip(entries, grads, strict=True):
        rows = state[:, start : start + parameter.size]
        w, m, v = (row.reshape(parameter.shape) for row in rows)
        # A parameter that is not its master rounded has been written since the last step.
        np.copyto(w, parameter.astype(w.dtype), where=w.astype(parameter.dtype) != parameter)
        g = grad * scale
        m += (1 - settings.betas[0]) * (g - m)
        v += (1 - settings.betas[1]) * (g * g - v)
        direction = m * first_correction / (np.sqrt(v * second_correction) + settings.eps)
        w -= rate.item() * (settings.decay_of(parameter) * w + direction)
        parameter[...] = w
    return norm
