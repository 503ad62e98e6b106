"""Kimi Delta Attention, and Gated DeltaNet as its case with one decay a head."""

from cuspear.dtypes import Array
from cuspear.kernels.kda import plan_kda
from cuspear.ops import checks
from cuspear.ops.checks import Result
from cuspear.ops.dispatch import Op
from cuspear.reference import kda as reference


def kda(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    *,
    scale: float | None = None,
    normalize_qk: bool = False,
    beta_sigmoid: bool = False,
    A_log: Array = None,
    dt_bias: Array = None,
    lower_bound: float | None = None,
    state: Array = None,
    cu_seqlens: Array = None,
    out: Array = None,
) -> Array:
    """The gated delta rule. For each head and token, with a state S [K,V]:

        S <- diag(exp(g)) @ S;    S <- S + beta * outer(k, v - k @ S);    o = scale * q @ S

    q and k are [B,T,Hk,K], v is [B,T,H,V] and beta [B,T,H]; H / Hk neighbouring heads share their q and k.
    g is [B,T,H,K], or [B,T,H] for Gated DeltaNet. `scale` defaults to 1 / sqrt(K). `normalize_qk` divides q
    and k by their lengths, and `beta_sigmoid` takes the sigmoid of beta. On a GPU, K is at most 256.

    g is the logarithm of the decay, so at most 0. Given `A_log` [H], it is a raw gate instead. With
    z = g + dt_bias and a = exp(A_log), the logarithm is -a * softplus(z), or lower_bound * sigmoid(a * z) if
    `lower_bound` is given. `dt_bias` is [H,K], or [H] for Gated DeltaNet.

    `state`, float32 [B,H,K,V], is read and updated in place, so a sequence can arrive in any chunks.
    `cu_seqlens` [N+1] splits a batch of 1 into N independent sequences; tokens after the last give 0.
    """
    arrays = {
        "q": q,
        "k": k,
        "v": v,
        "g": g,
        "beta": beta,
        "A_log": A_log,
        "dt_bias": dt_bias,
        "state": state,
        "cu_seqlens": cu_seqlens,
    }
    return KDA(
        arrays,
        out,
        scale=scale,
        normalize_qk=normalize_qk,
        beta_sigmoid=beta_sigmoid,
        lower_bound=lower_bound,
    )


def check_lower_bound(lower_bound: float | None) -> None:
    if lower_bound is not None and checks.scalar("lower_bound", lower_bound) >= 0:
        raise ValueError(f"lower_bound bounds a log decay and must be negative, got {lower_bound}")


def _check(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    A_log: Array,
    dt_bias: Array,
    state: Array,
    cu_seqlens: Array,
    scale: float | None,
    normalize_qk: bool,
    beta_sigmoid: bool,
    lower_bound: float | None,
) -> Result:
    checks.array("v", v, ["B", "T", "H", "V"])
    batch, tokens, heads, value_dim = v.shape
    checks.array("q", q, [batch, tokens, "Hk", "K"], [v.dtype])
    checks.array("k", k, q.shape, [v.dtype])
    key_heads, key_dim = q.shape[2:]
    if key_heads == 0 or heads % key_heads:
        raise ValueError(f"the heads of q and k must divide the {heads} heads of v, got {key_heads}")
    if key_dim == 0:
        raise ValueError(f"q and k must have at least one channel, got shape {list(q.shape)}")

    checks.array("g", g, None, checks.beside(v))
    gates = [heads] if g.ndim == 3 else [heads, key_dim]
    checks.array("g", g, [batch, tokens, *gates])
    checks.array("beta", beta, [batch, tokens, heads], checks.beside(v))
    if A_log is not None:
        checks.array("A_log", A_log, [heads], checks.beside(v))
    elif dt_bias is not None or lower_bound is not None:
        name = "lower_bound" if dt_bias is None else "dt_bias"
        raise ValueError(f"{name} belongs to a raw gate and needs A_log; without A_log, g is the log decay")
    if dt_bias is not None:
        checks.array("dt_bias", dt_bias, gates, checks.beside(v))
    check_lower_bound(lower_bound)
    if scale is not None:
        checks.scalar("scale", scale)
    checks.choice("normalize_qk", normalize_qk, (True, False))
    checks.choice("beta_sigmoid", beta_sigmoid, (True, False))

    sequences = checks.sequence_count(cu_seqlens, batch, tokens)
    if state is not None:
        checks.array("state", state, [sequences, heads, key_dim, value_dim], checks.state_types(v))
    return Result(v.shape, v.dtype)


KDA = Op("kda", _check, reference.kda, plan_kda, updates=("state",), indices=("cu_seqlens",))
