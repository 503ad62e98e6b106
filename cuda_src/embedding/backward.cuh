// dweight[id, :] = the sum of dy[token, :] over the tokens with that id, in an order that their sorted keys
// fix.
//
// A thread sums some columns of one row. So that a frequent id does not leave all its tokens to a few
// threads, earlier launches build levels of partial sums. Level 1 has a row for each aligned chunk of kChunk
// keys, level 2 for kChunk of those, and so on. A row is only filled if all its keys have one id.
//
// Options: T, kRuns, kWidth, kChunk; kBytesInFlight, of a thread.
#pragma once
#include "common/pack.cuh"
#include "common/runs.cuh"
#include "embedding/sort.cuh"

namespace cuspear::embedding {

template <class C>
struct Tokens {
    View<const typename C::T, 2> dy;
    View<const u64, 1> keys;
    View<float, 2> chunk_sums;  // One level after the other.
    RowShare share;
};

// One thread's columns of one row of the result.
template <class C>
struct Sum {
    static constexpr int kWidth = C::kWidth;
    Runs<C::kRuns, kWidth> runs;
    float values[C::kRuns][kWidth] = {};

    // Adds rows row_at(begin) to row_at(end - 1) of `source`.
    template <class T, class RowAt>
    INLINE void add(const T* source, i64 stride, int begin, int end, RowAt row_at) {
        constexpr int kRowsInFlight = C::kBytesInFlight / (C::kRuns * kWidth * sizeof(T));
        int rows[kRowsInFlight];
        const auto look_up_rows = [&](int index) {
            UNROLLED_FOR (int i = 0; i < kRowsInFlight; i++)
                rows[i] = index + i < end ? row_at(index + i) : 0;
        };
        look_up_rows(begin);
#pragma unroll 1
        for (int index = begin; index < end; index += kRowsInFlight) {
            Pack<T, kWidth> packs[kRowsInFlight][C::kRuns] = {};
            UNROLLED_FOR (int i = 0; i < kRowsInFlight; i++) {
                const T* row = source + rows[i] * stride;
                runs.for_each([&](int run, int column) {
                    if (index + i < end) packs[i][run] = Pack<T, kWidth>::load(row + column);
                });
            }
            look_up_rows(index + kRowsInFlight);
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

    INLINE void add_chunks(const Tokens<C>& tokens, int begin, int end) {
        add(tokens.chunk_sums.data, tokens.chunk_sums.stride[0], begin, end, [](int index) { return index; });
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
struct SumChunksArgs {
    Tokens<C> tokens;
    View<float, 2> level;
    int chunks, keys_in_chunk;
    int level_below;  // Its first row of chunk_sums.
};

template <class C>
__global__ void sum_chunks(const __grid_constant__ SumChunksArgs<C> args) {
    const Tokens<C>& tokens = args.tokens;
    Sum<C> sum = {Runs<C::kRuns, C::kWidth>(tokens.share)};
    ptx::wait_for_previous_launch();
    if (sum.runs.row >= args.chunks) return;
    const Key* keys = tokens.keys.data + sum.runs.row * args.keys_in_chunk;
    if (id_of(keys[0]) != id_of(keys[args.keys_in_chunk - 1])) return;
    const int begin = args.level_below + sum.runs.row * C::kChunk;
    if (args.keys_in_chunk == C::kChunk) {
        sum.add_tokens(tokens, begin, begin + C::kChunk);
    } else {
        sum.add_chunks(tokens, begin, begin + C::kChunk);
    }
    sum.store(args.level);
}

template <class C>
struct BackwardArgs {
    Tokens<C> tokens;
    View<float, 2> dweight;
    View<const float, 2> addend;  // Optional.
    View<const int, 1> starts;
    int count, levels, first_level_rows;
};

template <class C>
__global__ void backward(const __grid_constant__ BackwardArgs<C> args) {
    const Tokens<C>& tokens = args.tokens;
    Sum<C> sum = {Runs<C::kRuns, C::kWidth>(tokens.share)};
    ptx::wait_for_previous_launch();
    if (sum.runs.row >= args.count) return;

    int begin = args.starts.data[sum.runs.row], end = args.starts.data[sum.runs.row + 1];
    if (args.addend) sum.load(args.addend);
    // Adds what lies beside the whole chunks from begin to end, and leaves those to the next level.
    const auto climb = [&](bool is_top, auto add) {
        const int first_chunk = ceil_div(begin, C::kChunk), end_chunk = end / C::kChunk;
        const bool has_chunks = !is_top && first_chunk < end_chunk;
        add(begin, has_chunks ? first_chunk * C::kChunk : end);
        if (has_chunks) add(end_chunk * C::kChunk, end);
        begin = first_chunk, end = has_chunks ? end_chunk : 0;
    };
    climb(args.levels == 0, [&](int from, int to) { sum.add_tokens(tokens, from, to); });
    for (int level = 1, first = 0, rows = args.first_level_rows; begin < end; level++) {
        climb(level == args.levels,
              [&](int from, int to) { sum.add_chunks(tokens, first + from, first + to); });
        first += rows, rows /= C::kChunk;
    }
    sum.store(args.dweight);
}

}  // namespace cuspear::embedding
