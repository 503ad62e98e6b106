// The delta rule, 16 tokens at a time. With e(i, j) the product of the decays of tokens j + 1 to i, and
// q and k as given, before their norms:
//
//     N[i, j] = sum(k_i k_j e(i, j)), j < i         Qp_i = q_i e(i, -1)      Kr_j = k_j e(15, j)
//     P[i, j] = sum(q_i k_j e(i, j)), j <= i        Kp_i = k_i e(i, -1)
//     M = inverse(I + beta r^2 N) beta r            r and s: the diagonal factors that normalise k and q
//
//     U = M (V - r Kp S)        O = scale s (Qp S + P U)        S <- e(15, -1) S + Kr' U
//
// Only the last line needs the state S. The rest is a PreparedChunk, and chunks are prepared side by side.
//
// Sums over tokens cancel when keys repeat, so their operands, and the factors of N and P, are tf32. Only the
// two products that read S have 16-bit operands. With float32 data nothing is rounded: each operand is taken
// as the sum of two tf32 numbers.
//
// Layout: a warp is 8 quads of 4 lanes. Quad g holds tokens 2 g and 2 g + 1, so along a tensor-core
// operand's token axis come the 8 even tokens and then the 8 odd ones. Along the channel axis, a slice of
// 16 takes 4 neighbours from each lane of a quad, so that two slices are one 16-byte load.
#pragma once
#include "common/pack.cuh"
#include "ptx/mma.cuh"
#include "ptx/warp.cuh"

namespace cuspear::kda {

constexpr int kChunkTokens = 16;
constexpr int kSliceChannels = 16;

INLINE int quad() { return ptx::lane() / 4; }
INLINE int quad_lane() { return ptx::lane() % 4; }

// The first of this lane's four channels in a slice, and how far that is from its first of all.
INLINE constexpr int slice_offset(int slice) { return slice / 2 * 32 + slice % 2 * 4; }
INLINE int first_channel(int slice) { return quad_lane() * 8 + slice_offset(slice); }

using Words = Run<u32, 4>;
using Floats = Run<float, 4>;

// Tensor cores cut a float off to tf32. This factor takes the bias out of that and leaves exact values exact,
// in one instruction where rounding takes three.
INLINE float before_tf32(float x) { return x * (1.f + 0x3p-13f); }

// d (16 x 8) += a (16 x 8) b (8 x 8)
INLINE void multiply_add_tf32(float* d, const Floats& a, float b0, float b1) {
    u32 words[4];
    UNROLLED_FOR (int i = 0; i < 4; i++) words[i] = __float_as_uint(a.values[i]);
    ptx::mma<float>(d, words, __float_as_uint(b0), __float_as_uint(b1));
}

// A float as an operand of multiply_add_floats.
template <class T>
INLINE float as_operand(float x) {
    return kIsHalf<T> ? before_tf32(x) : x;
}

// d (16 x 8 N) += a (16 x 16) b (16 x 8 N), as precisely as data of type T needs. The N tiles take turns,
// since each product waits for the one before it in its tile.
template <class T, int N>
INLINE void multiply_add_floats(float* d, const Floats (&a)[2], const Floats (&b)[N]) {
    const auto add = [&](float* sums, auto of_a, auto of_b) {
        UNROLLED_FOR (int i = 0; i < 2 * N; i++) {
            const int step = i / N, tile = i % N;
            const Floats x = of_b(b[tile]);
            multiply_add_tf32(sums + 4 * tile, of_a(a[step]), x.values[2 * step], x.values[2 * step + 1]);
        }
    };
    const auto leading = [](Floats x) { return x; };
    const auto rest = [](Floats x) {
        UNROLLED_FOR (float& value : x.values) value -= __uint_as_float(__float_as_uint(value) & ~0x1fffu);
        return x;
    };
    if constexpr (kIsHalf<T>) {
        add(d, leading, leading);
    } else {
        // Tensor cores round their sums towards zero, so those stay short and begin with the small terms.
        float sums[4 * N] = {};
        add(sums, rest, leading);
        add(sums, leading, rest);
        add(sums, leading, leading);
        UNROLLED_FOR (int i = 0; i < 4 * N; i++) d[i] += sums[i];
    }
}
template <class T>
INLINE void multiply_add_floats(float* d, const Floats (&a)[2], const Floats& b) {
    multiply_add_floats<T, 1>(d, a, {b});
}

// A matrix over a chunk's tokens. Its rows lie even tokens first, which spares bank conflicts.
struct TokenMatrix {
    Floats rows[2][kChunkTokens / 2][kChunkTokens / 4];

    // This lane's part of the row of its even or odd token: columns 4 quad_lane() and on.
    INLINE Floats& mine(int odd) { return rows[odd][quad()][quad_lane()]; }
    INLINE const Floats& mine(int odd) const { return rows[odd][quad()][quad_lane()]; }
    INLINE Floats* row(int token) { return rows[token % 2][token / 2]; }
};

// 8 channels of Kr, with tokens side by side. The order spares both its writers and readers bank conflicts.
struct WrittenKeys {
    Floats parts[kWarpSize];

    // Tokens 4 `part` and on.
    INLINE Floats& at(int channel, int part) { return parts[index(channel, part)]; }
    INLINE const Floats& at(int channel, int part) const { return parts[index(channel, part)]; }
    static INLINE int index(int channel, int part) { return (4 * channel + part) ^ (channel & 6); }
};

// Channels past the head's last are padding, in which q and k are 0.
template <int kPaddedKeys, bool kHalves = true>
struct PreparedChunk {
    static constexpr int kSlices = kPaddedKeys / kSliceChannels;
    // Each lane's B operands for a slice: in 16 bits, or else of its even and of its odd token.
    using Operands = Either<kHalves, Words[kWarpSize], Floats[2][kWarpSize]>;

    Operands queries[kSlices], keys[kSlices];  // Qp, Kp
    WrittenKeys written_keys[kSlices][2];      // Kr
    Floats decay[kPaddedKeys / 4];             // e(15, -1)
    TokenMatrix solve, scores;                 // M, P
    Floats key_factors[kChunkTokens / 4];      // r
    Floats query_factors[kChunkTokens / 4];    // scale s
};

template <class C>
using ChunkOf = PreparedChunk<C::kPaddedKeys, kIsHalf<typename C::T>>;

}  // namespace cuspear::kda
