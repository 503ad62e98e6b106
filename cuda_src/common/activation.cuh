// Activations with their derivatives. None overflows, whatever the input.
#pragma once
#include "ptx/math.cuh"

namespace cuspear {

constexpr float kLog2E = 1.4426950408889634f;

INLINE float sigmoid(float x) { return ptx::reciprocal(1.f + ptx::exp2(-kLog2E * x)); }

struct Identity {
    static INLINE float value(float x) { return x; }
    static INLINE float slope(float) { return 1.f; }
};

struct Sigmoid {
    static INLINE float value(float x) { return sigmoid(x); }
    static INLINE float slope(float x) { return sigmoid(x) * sigmoid(-x); }
};

// x * sigmoid(x * (linear + cubic * x^2))
template <class Coefficients>
struct SelfGated {
    static constexpr float kLinear = Coefficients::kLinear, kCubic = Coefficients::kCubic;

    static INLINE float gate(float x) {
        const float rate = kCubic ? fmaf(-kLog2E * kCubic, x * x, -kLog2E * kLinear) : -kLog2E * kLinear;
        return ptx::reciprocal(1.f + ptx::exp2(x * rate));
    }
    static INLINE float value(float x) { return x * gate(x); }
    static INLINE float slope(float x) {
        const float s = gate(x), spread = s * (1.f - s);
        return spread > 0.f ? s + x * spread * fmaf(3.f * kCubic, x * x, kLinear) : s;
    }
};

struct SiluCoefficients {
    static constexpr float kLinear = 1.f, kCubic = 0.f;
};
struct QuickGeluCoefficients {
    static constexpr float kLinear = 1.702f, kCubic = 0.f;
};
// (1 + tanh(z)) / 2 = sigmoid(2z), with z = sqrt(2 / pi) * (x + 0.044715 x^3).
struct GeluTanhCoefficients {
    static constexpr float kLinear = 1.5957691216057308f, kCubic = 0.044715f * kLinear;
};
using Silu = SelfGated<SiluCoefficients>;
using QuickGelu = SelfGated<QuickGeluCoefficients>;
using GeluTanh = SelfGated<GeluTanhCoefficients>;

}  // namespace cuspear
