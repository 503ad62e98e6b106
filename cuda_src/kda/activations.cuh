// From the delta rule's raw inputs to its decays, write strengths and norms. See kernels/kda/inputs.py.
//
// Options: GateForm, one of the three below; the types ALog and DtBias; kKeyDim.
#pragma once
#include "common/activation.cuh"
#include "common/pack.cuh"
#include "ptx/math.cuh"

namespace cuspear::kda {

// Each form maps z = g + dt_bias and a = exp(A_log) to the base-2 logarithm of a decay.
struct GivenGate {
    static INLINE float log2_decay(float z, float, float) { return kLog2E * z; }
};

// -a softplus(z), with softplus(z) = max(z, 0) + log(1 + e) and e = exp(-|z|).
struct SoftplusGate {
    static INLINE float log2_decay(float z, float a, float) {
        const float x = kLog2E * z, e = ptx::exp2(-fabsf(x));
        // The slowest decays have the smallest e, most of which 1 + e would round away.
        const float series = e * fmaf(e, fmaf(e, kLog2E / 3, -kLog2E / 2), kLog2E);
        return -a * (fmaxf(x, 0.f) + (e < 1.f / 64 ? series : ptx::log2(1.f + e)));
    }
};

// lower_bound sigmoid(a z)
struct BoundedGate {
    static INLINE float log2_decay(float z, float a, float lower_bound) {
        return kLog2E * lower_bound * ptx::reciprocal(1.f + ptx::exp2(-kLog2E * a * z));
    }
};

// The gate of one head.
template <class Form>
struct HeadGate {
    float a, lower_bound;

    INLINE float log2_decay(float g, float bias) const { return Form::log2_decay(g + bias, a, lower_bound); }
    INLINE float decay(float g, float bias) const { return ptx::exp2(log2_decay(g, bias)); }
};

template <class C>
struct Activations {
    View<const typename C::ALog, 1> A_log;      // Optional.
    View<const typename C::DtBias, 2> dt_bias;  // Optional: [head, channel].
    float scale;                                // Of the output.
    float lower_bound;
    int normalize_qk, beta_sigmoid;

    INLINE HeadGate<typename C::GateForm> gate(int head) const {
        return {A_log ? ptx::exp2(kLog2E * convert<float>(*A_log.at(head))) : 1.f, lower_bound};
    }
    // Channels past the last have its bias.
    INLINE float bias(int head, int channel) const {
        return dt_bias ? convert<float>(*dt_bias.at(head, min(channel, C::kKeyDim - 1))) : 0.f;
    }
    INLINE float strength(float beta) const { return beta_sigmoid ? sigmoid(beta) : beta; }

    // What a row of q or k is multiplied by.
    INLINE float norm_factor(float sum_of_squares) const {
        return normalize_qk ? ptx::reciprocal_root(sum_of_squares + 1e-6f) : 1.f;
    }
};

}  // namespace cuspear::kda
