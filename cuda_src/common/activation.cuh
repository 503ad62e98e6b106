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

// x Phi(x), with Phi the normal distribution function.
struct Gelu {
    // Phi(-t) = 2^P(t) for t >= 0. P is a minimax fit that leaves errors under 4e-8 in Phi and in t Phi.
    static INLINE float tail(float t) {
        constexpr float kCoefficients[] = {
            2.12944314e-05f,  -1.05279341e-04f, -3.18046127e-04f, 7.27774638e-03f,
            -5.26260112e-02f, -4.59172720e-01f, -1.15110831f,     -1.f};
        float exponent = -1.24967449e-06f;
        UNROLLED_FOR (float coefficient : kCoefficients) exponent = fmaf(exponent, t, coefficient);
        return ptx::exp2(exponent);
    }
    // Beyond 16 the tail is exactly 0 in float.
    static INLINE float distance(float x) { return ptx::min_or_nan(fabsf(x), 16.f); }

    static INLINE float value(float x) { return fmaf(-distance(x), tail(distance(x)), fmaxf(x, 0.f)); }
    static INLINE float slope(float x) {
        const float t = distance(x), density = 0.3989422804f * ptx::exp2(-0.5f * kLog2E * t * t);
        const float at_minus_t = tail(t) - t * density;
        return x > 0.f ? 1.f - at_minus_t : at_minus_t;
    }
};

// Gelu with a shorter polynomial, for a result that is rounded to bfloat16 next. For |x| < 4 its relative
// error is under 2^-13, where that rounding's is up to 2^-8. Its absolute error is under 2e-5 everywhere.
struct GeluForBf16 {
    static INLINE float value(float x) {
        constexpr float kCoefficients[] = {5.91753788e-03f, -4.86389929e-02f, -4.63352951e-01f, -1.14976292f,
                                           -1.f};
        const float t = Gelu::distance(x);
        float exponent = -3.27729415e-04f;
        UNROLLED_FOR (float coefficient : kCoefficients) exponent = fmaf(exponent, t, coefficient);
        return fmaf(-t, ptx::exp2(exponent), fmaxf(x, 0.f));
    }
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
        const float rate = kCubic ? fmaf(3.f * kCubic, x * x, kLinear) : kLinear;
        return spread > 0.f ? s + x * spread * rate : s;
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
