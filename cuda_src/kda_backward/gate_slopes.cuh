// From the gradient of a log decay to those of z = g + dt_bias and of A_log; see kda/activations.cuh.
#pragma once
#include "kda/activations.cuh"

namespace cuspear::kda {

struct GateGradients {
    float z, A_log;
};

INLINE GateGradients through_gate(HeadGate<GivenGate>, float, float ddecay) { return {ddecay, 0.f}; }

// In both raw forms, a gate that has shut passes exactly 0 back, even if z is infinite.
INLINE GateGradients through_gate(HeadGate<SoftplusGate> gate, float z, float ddecay) {
    const float log_decay = gate.log2_decay(z, 0.f) * (1.f / kLog2E);
    const float e = ptx::exp2(-fabsf(kLog2E * z)), slope = (z > 0.f ? 1.f : e) * ptx::reciprocal(1.f + e);
    return {-gate.a * slope * ddecay, ddecay == 0.f ? 0.f : ddecay * log_decay};
}

INLINE GateGradients through_gate(HeadGate<BoundedGate> gate, float z, float ddecay) {
    const float e = ptx::exp2(-kLog2E * gate.a * fabsf(z));
    const float dz = gate.lower_bound * gate.a * e * ptx::reciprocal((1.f + e) * (1.f + e)) * ddecay;
    return {dz, dz == 0.f ? 0.f : dz * z};
}

}  // namespace cuspear::kda
