"""cuspear's LanguageModel in plain PyTorch: functions of a dict of tensors, differentiated by autograd."""

import functools

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import cuspear as cs

SWR_BLOCK = 16
KDA_CHUNK = 16


def parameters_of(model, device, dtype=torch.float32):
    """Copies of the model's parameters, under their names."""
    tensors = {name: torch.tensor(cs.asnumpy(view)) for name, view in model.state_dict().items()}
    return {name: tensor.to(device, dtype).requires_grad_() for name, tensor in tensors.items()}


def optimizer_of(parameters, lr, weight_decay=0.1, **options):
    """With the defaults of cs.optim.AdamW."""
    matrices = [p for p in parameters.values() if p.ndim > 1]
    vectors = [p for p in parameters.values() if p.ndim <= 1]
    groups = [{"params": matrices, "weight_decay": weight_decay}, {"params": vectors, "weight_decay": 0.0}]
    return torch.optim.AdamW(groups, lr, betas=(0.9, 0.95), eps=1e-8, **options)


def loss(model, p, ids, targets, *, recompute=False):
    """`model` gives only the architecture. The length of `ids` [B,T] must be a multiple of 16.

    With `recompute`, only the input of each block is kept for the backward pass.
    """
    run = functools.partial(checkpoint, _block, use_reentrant=False) if recompute else _block
    x = F.embedding(ids, p["model.embed_tokens.weight"])
    for index, block in enumerate(model.model.layers):
        x = run(block, _under(p, f"model.layers.{index}."), x, model.eps)
    output = p["model.embed_tokens.weight" if model.tie_embeddings else "lm_head.weight"]
    logits = F.linear(_norm(x, p["model.norm.weight"], model.eps), output)
    return F.cross_entropy(
        logits.flatten(0, 1).to(torch.promote_types(x.dtype, torch.float32)), targets.flatten()
    )


def _block(block, p, x, eps):
    mixer = {cs.nn.Phalanx: phalanx, cs.nn.KDA: kda, cs.nn.Attention: attention}[type(block.self_attn)]
    x = x + mixer(block.self_attn, _under(p, "self_attn."), _norm(x, p["input_layernorm.weight"], eps))
    h = _norm(x, p["post_attention_layernorm.weight"], eps)
    hidden = F.silu(F.linear(h, p["mlp.gate_proj.weight"])) * F.linear(h, p["mlp.up_proj.weight"])
    return x + F.linear(hidden, p["mlp.down_proj.weight"])


def attention(layer, p, x):
    q, k, v = (_heads(F.linear(x, p[f"{name}_proj.weight"]), layer.head_dim) for name in "qkv")
    half = layer.head_dim // 2
    positions, columns = (torch.arange(n, device=x.device, dtype=torch.float64) for n in (x.shape[1], half))
    angles = positions[:, None] * layer.rope_theta ** (-columns / half)
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)

    def turned(y):
        first, second = y.chunk(2, -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)

    mixed = F.scaled_dot_product_attention(turned(q), turned(k), v, is_causal=True)
    return F.linear(_merged(mixed), p["o_proj.weight"])


def phalanx(layer, p, x):
    """Each block of 16 tokens is a triangular product, plus what the block before it hands on."""
    a, b, c = (F.linear(x, p[f"param.proj_{name}.weight"], p[f"param.proj_{name}.bias"]) for name in "abc")
    v = F.linear(x, p["param.proj_v.weight"])
    u = _heads(b.sigmoid() * v, layer.head_dim).unflatten(2, (-1, SWR_BLOCK))
    wide = torch.promote_types(x.dtype, torch.float32)
    decay = F.logsigmoid(a.to(wide)).mT.unflatten(2, (-1, SWR_BLOCK)).cumsum(-1)[..., None]
    within = _decays(decay)[..., 0].to(u.dtype) @ u
    handed_on = F.pad(within[:, :, :-1, -1:], (0, 0, 0, 0, 1, 0))
    y = within + decay.exp().to(u.dtype) * handed_on
    return F.linear(c * _merged(y.flatten(2, 3)) + v, p["proj_out.weight"])


def kda(layer, p, x):
    def convolved(name):
        y, taps = F.linear(x, p[f"{name}_proj.weight"]), p[f"{name}_conv1d.weight"][:, 0]
        windows = F.pad(y, (0, 0, taps.shape[1] - 1, 0)).unfold(1, taps.shape[1], 1)
        return _heads(F.silu((windows * taps).sum(-1)), layer.head_dim)

    def low_rank(name):
        return F.linear(F.linear(x, p[f"{name}_a_proj.weight"]), p[f"{name}_b_proj.weight"])

    q, k, v = map(convolved, "qkv")
    q, k = (y * torch.rsqrt(y.square().sum(-1, keepdim=True) + 1e-6) for y in (q, k))
    g = -p["A_log"].exp()[:, None, None] * _heads(F.softplus(low_rank("f") + p["dt_bias"]), layer.head_dim)
    beta = _heads(F.linear(x, p["b_proj.weight"]).sigmoid(), 1)
    o = _delta_rule(q * layer.head_dim**-0.5, k, v, g, beta)
    normed = _merged(_norm(o, p["o_norm.weight"], layer.o_norm.eps))
    return F.linear(normed * low_rank("g").sigmoid(), p["o_proj.weight"])


def _delta_rule(q, k, v, g, beta):
    """S <- diag(exp g) S;  u = beta (v - S'k);  S <- S + k u';  o = S'q, by chunks, for [B,H,T,.]."""
    q, k, v, g, beta = (y.unflatten(2, (-1, KDA_CHUNK)) for y in (q, k, v, g, beta))
    decay = g.cumsum(-2)
    decayed_keys = _decays(decay) * k[..., None, :, :]
    scores, overlaps = ((y[..., None, :] * decayed_keys).sum(-1) for y in (q, k))
    # A chunk's updates solve (1 + beta overlaps) u = beta (v - exp(decay) k S), with S the state on entry.
    sides = beta * torch.cat([v, decay.exp() * k], -1)
    solved = torch.linalg.solve_triangular((beta * overlaps).tril(-1), sides, upper=False, unitriangular=True)
    fresh, recalled = solved.chunk(2, -1)
    queries, keys, fading = decay.exp() * q, decayed_keys[..., -1, :, :].mT, decay[..., -1, :, None].exp()

    state, outputs = q.new_zeros(*q.shape[:2], k.shape[-1], v.shape[-1]), []
    for n in range(q.shape[2]):
        u = fresh[:, :, n] - recalled[:, :, n] @ state
        outputs.append(queries[:, :, n] @ state + scores[:, :, n] @ u)
        state = fading[:, :, n] * state + keys[:, :, n] @ u
    return torch.cat(outputs, 2)


def _decays(summed):
    """From running sums of log decays [..., T, K], the decay from token j to token i as [..., i, j, K]."""
    is_later = torch.ones(summed.shape[-2], summed.shape[-2], dtype=torch.bool, device=summed.device).triu(1)
    return (
        (summed[..., :, None, :] - summed[..., None, :, :]).masked_fill(is_later[..., None], -torch.inf).exp()
    )


def _norm(x, weight, eps):
    return F.rms_norm(x, x.shape[-1:], weight, eps)


def _heads(x, head_dim):
    return x.unflatten(-1, (-1, head_dim)).transpose(1, 2)


def _merged(x):
    return x.transpose(1, 2).flatten(2)


def _under(p, prefix):
    return {name.removeprefix(prefix): value for name, value in p.items() if name.startswith(prefix)}
