// dweight[id, :] = the sum of dy[token, :] over the tokens with that id, in the order of their sorted keys.
//
// A thread sums kWidth columns of one row. So that a frequent id does not leave all its tokens to a few
// threads, a first launch sums each aligned chunk of kChunk keys that has only one id.
//
// Options: T, kWidth, kChunk.
#pragma once
#include "common/divisor.cuh"
#include "common/pack.cuh"
#include "embedding/sort.cuh"

namespace cuspear::embedding {

template <class C>
struct Tokens {
    View<const typename C::T, 2> dy;
    View<const u64, 1> keys;
    View<float, 2> chunk_sums;
    int chunks, dim;
};

// One thread's columns of one row of the result.
template <class C>
struct Sum {
    static constexpr int kWidth = C::kWidth, kRowsInFlight = 4;
    u64 row;
    int column;
    float values[kWidth] = {};

    INLINE explicit Sum(int dim) : row(u64(blockIdx.x) * blockDim.x + threadIdx.x) {
        column = split_off(row, dim / kWidth) * kWidth;
    }

    // Adds rows row_at(begin) to row_at(end - 1) of `source`.
    template <class T, class RowAt>
    INLINE void add(const T* source, i64 stride, int begin, int end, RowAt row_at) {
#pragma unroll 1
        for (int index = begin; index < end; index += kRowsInFlight) {
            Pack<T, kWidth> packs[kRowsInFlight] = {};
            UNROLLED_FOR (int i = 0; i < kRowsInFlight; i++) {
                if (index + i < end) packs[i] = packs[i].load(source + row_at(index + i) * stride + column);
            }
            UNROLLED_FOR (const auto& pack : packs) {
                UNROLLED_FOR (int i = 0; i < kWidth; i++) values[i] += pack[i];
            }
        }
    }

    INLINE void add_tokens(const Tokens<C>& tokens, int begin, int end) {
        add(tokens.dy.data, tokens.dy.stride[0], begin, end,
            [&](int index) { return position_of(tokens.keys.data[index]); });
    }

    INLINE void add_rows(const float* source, i64 stride, int begin, int end) {
        add(source, stride, begin, end, [](int index) { return index; });
    }

    INLINE void store(const View<float, 2>& target) const {
        store_run<kWidth>(target.at(i64(row), column), values);
    }
};

template <class C>
__global__ void sum_chunks(const __grid_constant__ Tokens<C> tokens) {
    Sum<C> sum(tokens.dim);
    ptx::wait_for_previous_launch();
    if (sum.row >= tokens.chunks) return;
    const int begin = sum.row * C::kChunk, end = begin + C::kChunk;
    if (id_of(tokens.keys.data[begin]) != id_of(tokens.keys.data[end - 1])) return;
    sum.add_tokens(tokens, begin, end);
    sum.store(tokens.chunk_sums);
}

template <class C>
struct BackwardArgs {
    Tokens<C> tokens;
    View<float, 2> dweight;
    View<const float, 2> addend;  // Optional.
    View<const int, 1> starts;
    int count;
};

template <class C>
__global__ void backward(const __grid_constant__ BackwardArgs<C> args) {
    const Tokens<C>& tokens = args.tokens;
    Sum<C> sum(tokens.dim);
    ptx::wait_for_previous_launch();
    if (sum.row >= args.count) return;

    const int id = sum.row, begin = args.starts.data[id], end = args.starts.data[id + 1];
    if (args.addend) load_run<C::kWidth>(sum.values, args.addend.at(id, sum.column));
    const int first_chunk = ceil_div(begin, C::kChunk), end_chunk = end / C::kChunk;
    if (first_chunk < end_chunk) {
        sum.add_tokens(tokens, begin, first_chunk * C::kChunk);
        sum.add_rows(tokens.chunk_sums.data, tokens.chunk_sums.stride[0], first_chunk, end_chunk);
    }
    sum.add_tokens(tokens, first_chunk < end_chunk ? end_chunk * C::kChunk : begin, end);
    sum.store(args.dweight);
}

}  // namespace cuspear::embedding
