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

// From the B operands of a sum over channels to those of a sum over tokens.
INLINE void transpose(Words (&operands)[kWarpSize]) {
    const Words old = operands[ptx::lane()];
    operands[ptx::lane()] = {ptx::transposed(old.values[0]), ptx::transposed(old.values[2]),
                             ptx::transposed(old.values[1]), ptx::transposed(old.values[3])};
}

// In float32, those of the even and the odd token become those of the slice's two halves.
INLINE void transpose(Floats (&operands)[2][kWarpSize]) {
    Floats halves[2];
    UNROLLED_FOR (int odd = 0; odd < 2; odd++) {
        const auto old = Pack<float, 4>::load(operands[odd][ptx::lane()].values);
        UNROLLED_FOR (int half = 0; half < 2; half++) {
            Pack<float, 2> tokens;
            transpose_pair(tokens.words, old.words + 2 * half);
            halves[half].values[odd] = tokens[0], halves[half].values[2 + odd] = tokens[1];
        }
    }
    UNROLLED_FOR (int half = 0; half < 2; half++) operands[half][ptx::lane()] = halves[half];
}

// Makes a chunk ready for step_back: M, P, Qp and Kp are transposed. By one warp.
template <class Chunk>
INLINE void turn_around(Chunk& chunk) {
    transpose(chunk.solve);
    transpose(chunk.scores);
    UNROLLED_FOR (int slice = 0; slice < Chunk::kSlices; slice++) {
        transpose(chunk.queries[slice]);
        transpose(chunk.keys[slice]);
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
    INLINE void add_product_to(float (&sum)[8], const Words (&operands)[kWarpSize]) const {
        const Words b = operands[ptx::lane()];
        multiply_add<T>(sum, high, b);
        multiply_add<T>(sum, low, b);
    }
};

template <>
struct SplitStrip<float> {
    TokenStrip strip;

    INLINE void add_product_to(float (&sum)[8], const Floats (&operands)[2][kWarpSize]) const {
        strip.add_product_to<float>(sum, {operands[0][ptx::lane()], operands[1][ptx::lane()]});
    }
};

// Takes X back through a chunk that has been turned around, and returns B. X is read as tf32: without decay
// it grows in the directions that no key has, and 16 bits would let those swamp the keys' own.
template <class C, class T = typename C::T>
INLINE TokenStrip step_back(StateStrip<C>& carried, const ChunkOf<C>& chunk, TokenStrip y, float scale) {
    y.scale_tokens(chunk.query_factors[quad_lane()], scale);
    TokenStrip du = {}, b = {};
    du.add_product<T>(chunk.scores, y);
    const SplitStrip<T> split_y{y};
    UNROLLED_FOR (int slice = 0; slice < chunk.kSlices; slice++) {
        Floats x[2], keys[2];  // For each half, and for the even and the odd token.
        UNROLLED_FOR (int c = 0; c < 4; c++) {
            UNROLLED_FOR (int second = 0; second < 2; second++)
                x[c / 2].values[c % 2 * 2 + second] =
                    as_operand<T>(carried.slices[slice][c / 2 * 4 + 2 * second + c % 2]);
            const Floats& tokens = chunk.written_keys[slice][c / 2].at(2 * quad_lane() + c % 2, quad() / 2);
            const auto pair = Pack<float, 2>::load(tokens.values + quad() % 2 * 2);
            keys[0].values[c] = pair[0], keys[1].values[c] = pair[1];
        }
        multiply_add_floats<T>(du.d, x, keys);
    }
    UNROLLED_FOR (int slice = 0; slice < chunk.kSlices; slice++) {
        carried.decay(chunk, slice);
        split_y.add_product_to(carried.slices[slice], chunk.queries[slice]);
    }
    b.add_product<T>(chunk.solve, du);
    b.scale_tokens(chunk.key_factors[quad_lane()], -1.f);
    const SplitStrip<T> split_b{b};
    UNROLLED_FOR (int slice = 0; slice < chunk.kSlices; slice++)
        split_b.add_product_to(carried.slices[slice], chunk.keys[slice]);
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
        UNROLLED_FOR (int pair = 0; pair < 2; pair++) {
            T* columns = target + (first_channel(slice) + 2 * pair) * kStripColumns + 4 * quad();
            store_run<4>(columns, state.slices[slice] + 4 * pair);
        }
    }
}

}  // namespace cuspear::kda
