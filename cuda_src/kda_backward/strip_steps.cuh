// A warp's step back through a PreparedChunk, which yields B (see tape.cuh), and how it records strips.
//
// The tape has a strip's columns in the order of a StateStrip's lanes: in each four, the middle two are
// swapped. A recorded strip of a state is [pair of channels, column, channel of the pair].
#pragma once
#include "kda/chunk_state.cuh"

namespace cuspear::kda {

INLINE void transpose(TokenMatrix& matrix) {
    Floats columns[2];
    UNROLLED_FOR (int i = 0; i < 4; i++) {
        const float* row = matrix.row(4 * quad_lane() + i)[quad() / 2].values + quad() % 2 * 2;
        UNROLLED_FOR (int odd = 0; odd < 2; odd++) columns[odd].values[i] = row[odd];
    }
    __syncwarp();
    UNROLLED_FOR (int odd = 0; odd < 2; odd++) matrix.mine(odd) = columns[odd];
}

// From the B operand of a sum over channels to that of a sum over tokens.
INLINE void transpose(Words& operand) {
    const Words old = operand;
    operand = {ptx::transposed(old.values[0]), ptx::transposed(old.values[2]), ptx::transposed(old.values[1]),
               ptx::transposed(old.values[3])};
}

// Makes a chunk ready for step_back: M, P, Qp and Kp are transposed. By one warp.
template <int kPaddedKeys>
INLINE void turn_around(PreparedChunk<kPaddedKeys>& chunk) {
    transpose(chunk.solve);
    transpose(chunk.scores);
    UNROLLED_FOR (int slice = 0; slice < chunk.kSlices; slice++) {
        transpose(chunk.queries[slice][ptx::lane()]);
        transpose(chunk.keys[slice][ptx::lane()]);
    }
}

// An A operand as the sum of two 16-bit ones, for sums over tokens, which cancel when keys repeat.
template <class T>
struct SplitStrip {
    Words high, low;

    INLINE explicit SplitStrip(TokenStrip strip) : high(rounded<T>(strip.d)) {
        UNROLLED_FOR (int i = 0; i < 8; i++) strip.d[i] -= ptx::unpack_half<T>(high.values[i / 2], i % 2);
        low = rounded<T>(strip.d);
    }
    INLINE void add_product_to(float (&sum)[8], const Words b) const {
        multiply_add<T>(sum, high, b);
        multiply_add<T>(sum, low, b);
    }
};

// Takes X back through a chunk that has been turned around, and returns B. X is read as tf32: without decay
// it grows in the directions that no key has, and 16 bits would let those swamp the keys' own.
template <class C, class T = typename C::T>
INLINE TokenStrip step_back(StateStrip<C>& carried, const PreparedChunk<C::kPaddedKeys>& chunk, TokenStrip y,
                            float scale) {
    y.scale_tokens(chunk.query_factors[quad_lane()], scale);
    TokenStrip du = {}, b = {};
    du.add_product(chunk.scores, y);
    const SplitStrip<T> split_y(y);
    UNROLLED_FOR (int slice = 0; slice < chunk.kSlices; slice++) {
        UNROLLED_FOR (int half = 0; half < 2; half++) {
            const float* x = carried.slices[slice] + 4 * half;
            const Floats a = {before_tf32(x[0]), before_tf32(x[2]), before_tf32(x[1]), before_tf32(x[3])};
            float keys[2][2];  // [channel][even or odd token]
            UNROLLED_FOR (int c = 0; c < 2; c++) {
                const Floats& tokens = chunk.written_keys[slice][half].at(2 * quad_lane() + c, quad() / 2);
                load_run<2>(keys[c], tokens.values + quad() % 2 * 2);
            }
            UNROLLED_FOR (int odd = 0; odd < 2; odd++)
                multiply_add_tf32(du.d + 4 * odd, a, keys[0][odd], keys[1][odd]);
        }
        carried.decay(chunk, slice);
        split_y.add_product_to(carried.slices[slice], chunk.queries[slice][ptx::lane()]);
    }
    b.add_product(chunk.solve, du);
    b.scale_tokens(chunk.key_factors[quad_lane()], -1.f);
    const SplitStrip<T> split_b(b);
    UNROLLED_FOR (int slice = 0; slice < chunk.kSlices; slice++)
        split_b.add_product_to(carried.slices[slice], chunk.keys[slice][ptx::lane()]);
    return b;
}

// Writes the first `length` tokens of `strip`.
INLINE void record(float* rows, const TokenStrip& strip, int length) {
    UNROLLED_FOR (int i = 0; i < 8; i++) {
        const int token = 4 * quad_lane() + TokenStrip::token_of(i);
        const float pair[2] = {strip.d[i], strip.d[i | 2]};
        if (i % 4 < 2 && token < length) store_run<2>(rows + token * kStripColumns + 2 * quad(), pair);
    }
}

template <class T, class C>
INLINE void record(T* target, const StateStrip<C>& state) {
    UNROLLED_FOR (int slice = 0; slice < C::kPaddedKeys / kSliceChannels; slice++) {
        const Words words = rounded<T>(state.slices[slice]);
        UNROLLED_FOR (int pair = 0; pair < 2; pair++) {
            T* columns = target + (first_channel(slice) + 2 * pair) * kStripColumns + 4 * quad();
            *reinterpret_cast<Run<u32, 2>*>(columns) = {words.values[2 * pair], words.values[2 * pair + 1]};
        }
    }
}

}  // namespace cuspear::kda
