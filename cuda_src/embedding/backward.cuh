// dweight[id, :] = the sum of dy[token, :] over the tokens with that id, in the order of their sorted keys.
//
// A thread sums some columns of one row. So that a frequent id does not leave all its tokens to a few
// threads, a first launch sums each aligned chunk of kChunk keys that has only one id.
//
// Options: T, kRuns, kWidth, kChunk.
#pragma once
#include "common/pack.cuh"
#include "common/runs.cuh"
#include "embedding/sort.cuh"

namespace cuspear::embedding {

template <class C>
struct Tokens {
    View<const typename C::T, 2> dy;
    View<const u64, 1> keys;
    View<float, 2> chunk_sums;
    RowShare share;
    int chunks;
};

// One thread's columns of one row of the result.
template <class C>
struct Sum {
    static constexpr int kWidth = C::kWidth, kRowsInFlight = 4;
    Runs<C::kRuns, kWidth> runs;
    float values[C::kRuns][kWidth] = {};

    // Adds rows row_at(begin) to row_at(end - 1) of `source`.
    template <class T, class RowAt>
    INLINE void add(const T* source, i64 stride, int begin, int end, RowAt row_at) {
#pragma unroll 1
        for (int index = begin; index < end; index += kRowsInFlight) {
            Pack<T, kWidth> packs[kRowsInFlight][C::kRuns] = {};
            UNROLLED_FOR (int i = 0; i < kRowsInFlight; i++) {
                const T* row = source + (index + i < end ? row_at(index + i) : 0) * stride;
                runs.for_each([&](int run, int column) {
                    if (index + i < end) packs[i][run] = Pack<T, kWidth>::load(row + column);
                });
            }
            UNROLLED_FOR (const auto& row : packs) {
                UNROLLED_FOR (int i = 0; i < C::kRuns * kWidth; i++)
                    values[i / kWidth][i % kWidth] += row[i / kWidth][i % kWidth];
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

    INLINE void load(const View<const float, 2>& source) {
        runs.for_each(
            [&](int run, int column) { load_run<kWidth>(values[run], source.at(i64(runs.row), column)); });
    }

    INLINE void store(const View<float, 2>& target) const {
        runs.for_each(
            [&](int run, int column) { store_run<kWidth>(target.at(i64(runs.row), column), values[run]); });
    }
};

template <class C>
__global__ void sum_chunks(const __grid_constant__ Tokens<C> tokens) {
    Sum<C> sum = {Runs<C::kRuns, C::kWidth>(tokens.share)};
    ptx::wait_for_previous_launch();
    if (sum.runs.row >= tokens.chunks) return;
    const int begin = sum.runs.row * C::kChunk, end = begin + C::kChunk;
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
    Sum<C> sum = {Runs<C::kRuns, C::kWidth>(tokens.share)};
    ptx::wait_for_previous_launch();
    if (sum.runs.row >= args.count) return;

    const int id = sum.runs.row, begin = args.starts.data[id], end = args.starts.data[id + 1];
    if (args.addend) sum.load(args.addend);
    const int first_chunk = ceil_div(begin, C::kChunk), end_chunk = end / C::kChunk;
    if (first_chunk < end_chunk) {
        sum.add_tokens(tokens, begin, first_chunk * C::kChunk);
        sum.add_rows(tokens.chunk_sums.data, tokens.chunk_sums.stride[0], first_chunk, end_chunk);
    }
    sum.add_tokens(tokens, first_chunk < end_chunk ? end_chunk * C::kChunk : begin, end);
    sum.store(args.dweight);
}

}  // namespace cuspear::embedding
