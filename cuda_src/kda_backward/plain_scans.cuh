// Both scans of tape.cuh a token at a time, in float32, for whatever the chunked kernels do not take.
//
// A thread block takes some value columns of one sequence and head in one direction. A recorded strip of a
// state is [channel, column], with zeros past the last column.
//
// Options: those of tape.cuh and kda/token_stream.cuh.
#pragma once
#include "kda/token_stream.cuh"
#include "kda_backward/tape.cuh"
#include "ptx/grid.cuh"

namespace cuspear::kda {

template <class C>
struct PlainScansArgs {
    Inputs<C> inputs;
    Recording<C> recording;
    Packing packing;
    Divisor parts, heads;
    int value_dim;
};

template <class C>
struct PlainScan {
    using Tile = StateTile<C>;
    using Columns = float[Tile::kRun];

    const PlainScansArgs<C>& args;
    int sequence, head, first_column;
    Tile tile = {};

    // Takes X back through a token whose `v` is dO, and gives B. As k . (X + q Y') = k . X + (k . q) Y, it
    // needs one round of sums too.
    INLINE void step_back(Columns& b, const typename Tile::Token& token) {
        const auto sums = tile.template sum_over_keys<false, false>(token, args.inputs.activations);
        Columns y;
        load_run<Tile::kRun>(y, token.v + Tile::column());
        UNROLLED_FOR (int c = 0; c < Tile::kRun; c++) {
            y[c] *= args.recording.scale * sums.q_factor;
            b[c] = -token.strength * sums.k_factor * sums.k_factor * fmaf(sums.kq, y[c], sums.recalled[c]);
        }
        tile.add_outer(token.q, y);
        tile.add_outer(token.k, b);
        tile.scale_rows(token.decay);
    }

    template <bool kBack>
    INLINE void scan() {
        const Recording<C>& recording = args.recording;
        const Tape<C>& tape = recording.tape;
        const Span span = args.packing.span(sequence);
        const int column = first_column + Tile::column(), columns = args.value_dim - column;
        const int strip = column / kStripColumns, offset = column % kStripColumns;
        const bool has_strip = column - offset < args.value_dim;
        const int first_slot = Tape<C>::Span::first_of(args.packing, sequence);
        float* rows = tape.rows(kBack).at(span.batch, head, strip) + offset;

        const auto step = [&](const auto& staged, int token) {
            const u32 index = token - span.begin;
            if ((index + kBack) % tape.kSpanTokens == 0 || (kBack && token == span.end - 1)) {
                float* kept = tape.states(kBack).at(first_slot + index / tape.kSpanTokens, head, strip);
                tile.template store<KnownStrides<kStripColumns, 1>>(kept + offset, {},
                                                                    has_strip * Tile::kRun);
            }
            Columns result;
            if constexpr (kBack) {
                step_back(result, staged);
            } else {
                const auto sums = tile.template take_in<false>(result, staged, args.inputs.activations);
                if (threadIdx.x == 0 && first_column == 0) {
                    *tape.key_factors.at(span.batch, token, head) = sums.k_factor;
                    *tape.query_factors.at(span.batch, token, head) = sums.q_factor;
                }
            }
            if (has_strip && Tile::reports())
                store_run<Tile::kRun>(rows + i64(token) * kStripColumns, result);
        };

        if (const auto& start = recording.start(kBack))
            tile.template load<KnownStrides<0, 0>>(start.at(sequence, head, 0, column), start.stride,
                                                   columns);
        if (span.end > span.begin) {
            TokenStream<C> stream(args.inputs, recording.given(kBack), span.batch, head, first_column,
                                  args.value_dim - first_column);
            stream.start(span, kBack);
            stream.for_each(step);
        }
        if (const auto& end = recording.dentry; kBack && end)
            tile.template store<KnownStrides<0, 0>>(end.at(sequence, head, 0, column), end.stride, columns);
    }
};

template <class C>
__global__ void __launch_bounds__(kWarpSize* C::kWarps, 1)
    plain_scans(const __grid_constant__ PlainScansArgs<C> args) {
    int sequence = blockIdx.x / 2;
    const int part = args.parts.split_off(sequence), head = args.heads.split_off(sequence);
    PlainScan<C> block = {args, sequence, head, part * StateTile<C>::kColumns};
    ptx::wait_for_previous_launch();
    if (blockIdx.x % 2) {
        block.template scan<true>();
    } else {
        block.template scan<false>();
    }
}

}  // namespace cuspear::kda
