// A long sequence, scanned in segments side by side.
//
// Outputs and exit are affine in the state S that a segment is entered with. So each segment but the first is
// scanned twice: from zeros with its values, which gives O0 and B, and from the identity with values of 0,
// which gives the responses R and the transition A. Two kernels then finish the work:
//
//     join_segments:     S <- A S + B, from segment to segment
//     correct_outputs:   O = O0 + R S
//
// Options: T, kKeyDim, kPaddedKeys; for correct_outputs, kWarps.
#pragma once
#include "kda/chunk_state.cuh"
#include "kda/inputs.cuh"
#include "kda/schedule.cuh"
#include "ptx/grid.cuh"

namespace cuspear::kda {

template <class C>
struct SegmentResults {
    View<typename C::T, 4> responses;  // [batch, token, head, channel]
    View<float, 4> transitions;        // [segment, head, channel after, channel before]
    // [segment, head, strip], then the strip by columns: B, and once joined the whole state.
    View<float, 3> exits;
};

template <class C>
struct SegmentArgs {
    Schedule schedule;
    SegmentResults<C> results;
    View<typename C::T, 4> out;
    View<float, 4> state;  // Optional.
    Divisor heads;
    Divisor parts;  // Blocks across a head's strips.
    int shares;     // Blocks for each head and part.
    int value_dim;
};

// Takes one strip through the segments of one sequence, the first of which is `first` in the table. Each warp
// of the block computes 16 channels.
template <class C>
INLINE void join_strip(const SegmentArgs<C>& args, int first, const Segment& segment, int head, int strip) {
    constexpr int kSlices = ceil_div(C::kKeyDim, kSliceChannels);
    __shared__ Floats entries[2][kStripColumns][C::kPaddedKeys / 4 + 4];  // Padded against bank conflicts.

    // Accumulators [column, channel], in pairs of channels.
    const int first_of_warp = ptx::warp() * kSliceChannels;
    const auto column_of = [](int pair) { return quad() + pair % 2 * 8; };
    const auto channel_of = [&](int pair) { return first_of_warp + pair / 2 * 8 + 2 * quad_lane(); };
    const auto exit_of = [&](int index, int pair) {
        return args.results.exits.at(first + index, head, strip) + column_of(pair) * C::kPaddedKeys +
               channel_of(pair);
    };
    const int count = segment.count - !args.state;  // Nobody else needs the last exit.
    const auto load_rows = [&](Floats(&rows)[2], int index, int slice) {
        UNROLLED_FOR (int half = 0; half < 2; half++) {
            // Rows that do not exist are the last one, and their sums are dropped.
            const int channel = min(first_of_warp + 8 * half + quad(), C::kKeyDim - 1);
            const float* row =
                args.results.transitions.at(first + min(index, segment.count - 1), head, channel);
            rows[half] = reinterpret_cast<const Floats*>(row)[4 * slice + quad_lane()];
        }
    };
    // If the registers hold two transitions, the next is loaded while one is used.
    constexpr bool kLoadsAhead = kSlices <= 8;
    constexpr int kHeld = kLoadsAhead ? kSlices : 1;
    Floats next[kHeld][2];
    float sums[4][2];
    UNROLLED_FOR (int pair = 0; pair < 4; pair++) load_run<2>(sums[pair], exit_of(0, pair));
    UNROLLED_FOR (int slice = 0; kLoadsAhead && slice < kHeld; slice++) load_rows(next[slice], 1, slice);

#pragma unroll 1
    for (int index = 1; index < count; index++) {
        auto& entry = entries[index % 2];
        Floats rows[kHeld][2];
        UNROLLED_FOR (int i = 0; kLoadsAhead && i < 2 * kHeld; i++) rows[i / 2][i % 2] = next[i / 2][i % 2];
        UNROLLED_FOR (int pair = 0; pair < 4; pair++) {
            const int channel = channel_of(pair);
            store_run<2>(entry[column_of(pair)][channel / 4].values + channel % 4, sums[pair]);
            load_run<2>(sums[pair], exit_of(index, pair));
        }
        UNROLLED_FOR (int slice = 0; kLoadsAhead && slice < kHeld; slice++)
            load_rows(next[slice], index + 1, slice);
        __syncthreads();
        float products[8] = {};
#pragma unroll kLoadsAhead ? kSlices : 2
        for (int slice = 0; slice < kSlices; slice++) {
            if constexpr (!kLoadsAhead) load_rows(rows[0], index, slice);
            Floats a[2];
            UNROLLED_FOR (int second = 0; second < 2; second++) {
                const Floats column = entry[column_of(second)][4 * slice + quad_lane()];
                UNROLLED_FOR (int c = 0; c < 4; c++) a[c / 2].values[c % 2 * 2 + second] = column.values[c];
            }
            // Errors of the joins add up along the sequence, so they are float32 for any data.
            multiply_add_floats<float>(products, a, rows[slice % kHeld]);
        }
        UNROLLED_FOR (int i = 0; i < 8; i++) {
            if (channel_of(i / 2) + i % 2 < C::kKeyDim) sums[i / 2][i % 2] += products[i];
        }
        UNROLLED_FOR (int pair = 0; pair < 4; pair++) store_run<2>(exit_of(index, pair), sums[pair]);
    }

    UNROLLED_FOR (int i = 0; i < 8; i++) {
        const int channel = channel_of(i / 2) + i % 2, column = strip * kStripColumns + column_of(i / 2);
        if (args.state && channel < C::kKeyDim && column < args.value_dim)
            *args.state.at(segment.sequence, head, channel, column) = sums[i / 2][i % 2];
    }
}

// The blocks of a head and strip take the sequences in turn.
template <class C>
__global__ void __launch_bounds__(ceil_div(C::kKeyDim, kSliceChannels) * kWarpSize, 1)
    join_segments(const __grid_constant__ SegmentArgs<C> args) {
    int wait = blockIdx.x;
    const int strip = args.parts.split_off(wait), head = args.heads.split_off(wait);
    ptx::wait_for_previous_launch();
    for (int first = 0; first < args.schedule.total().segments; first += args.schedule.segment(first).count) {
        if (wait-- > 0) continue;
        join_strip(args, first, args.schedule.segment(first), head, strip);
        wait = args.shares - 1;
        __syncthreads();
    }
}

// A strip of the state that a segment is entered with, as an operand.
template <class C>
struct Entry {
    using T = typename C::T;
    static constexpr int kSlices = ChunkOf<C>::kSlices;

    StateStrip<C> floats;
    Words halves[kSlices];  // For 16-bit data.

    INLINE explicit Entry(const float* strip) {
        floats.load_by_columns(strip);
        if constexpr (kIsHalf<T>) {
            UNROLLED_FOR (int slice = 0; slice < kSlices; slice++)
                halves[slice] = rounded<T>(floats.slices[slice]);
        }
    }

    // R S, from this lane's channels of R: [pair of slices, even or odd token].
    INLINE TokenStrip read_by(const Pack<T, 8> (&responses)[kSlices / 2][2]) const {
        TokenStrip sum = {};
        UNROLLED_FOR (int slice = 0; slice < kSlices; slice++) {
            const auto& tokens = responses[slice / 2];
            if constexpr (kIsHalf<T>) {
                Words b;
                UNROLLED_FOR (int i = 0; i < 4; i++) b.values[i] = tokens[i / 2].words[slice % 2 * 2 + i % 2];
                multiply_add<T>(sum.d, halves[slice], b);
            } else {
                Floats b[2];
                UNROLLED_FOR (int i = 0; i < 8; i++)
                    b[i / 4].values[i % 4] = tokens[i / 4][slice % 2 * 4 + i % 4];
                floats.add_float_product_to(sum, slice, b);
            }
        }
        return sum;
    }
};

// A warp's strip of the outputs of some chunks of a later segment.
template <class C>
INLINE void correct_strip(const SegmentArgs<C>& args, int segment, int head, int strip, TokenRun left) {
    using T = typename C::T;
    constexpr int kChunksAhead = 2;
    const Entry<C> entry(args.results.exits.at(segment - 1, head, strip));
    const int column = strip * kStripColumns + 4 * quad_lane();
    // Half of the lanes bring a later chunk's outputs into L2, and the others its responses.
    const int row = kChunksAhead * kChunkTokens + ptx::lane() % kChunkTokens;
    const bool takes_outputs = ptx::lane() < kChunkTokens || strip * kStripColumns >= C::kKeyDim;
    const View<T, 4>& prefetched = takes_outputs ? args.out : args.results.responses;
    const T* ahead = prefetched.at(left.batch, left.token + row, head) + strip * kStripColumns;
#pragma unroll 1
    for (; left.length > 0; left = left.from_chunk(1)) {
        if (row < left.length) ptx::prefetch_to_l2(ahead);
        ahead = ptx::advance(ahead, kChunkTokens * prefetched.stride[1]);
        T* even_row = args.out.at(left.batch, left.my_token(0), head) + column;
        const TokenRun written = column < args.value_dim ? left : TokenRun{};
        StripRow<T> rows[2] = {};
        UNROLLED_FOR (int odd = 0; odd < 2; odd++) {
            if (written.has_mine(odd))
                rows[odd] = *reinterpret_cast<StripRow<T>*>(even_row + odd * args.out.stride[1]);
        }
        // A token past the end has the last one's, which spares the loads a branch.
        const auto responses_of = [&](int odd) {
            const int token = min(left.my_token(odd), left.token + left.length - 1);
            return args.results.responses.at(left.batch, token, head) + first_channel(0);
        };
        const T* rows_of_responses[2] = {responses_of(0), responses_of(1)};
        Pack<T, 8> responses[C::kPaddedKeys / 32][2];
        UNROLLED_FOR (int i = 0; i < C::kPaddedKeys / 16; i++) {
            const int odd = i % 2, slice = i - odd;
            responses[i / 2][odd] =
                load_channels<8, C>(rows_of_responses[odd] + slice_offset(slice), first_channel(slice), true);
        }
        TokenStrip sum = entry.read_by(responses);
        const TokenStrip from_zeros = TokenStrip::from_rows<T>(rows);
        UNROLLED_FOR (int i = 0; i < 8; i++) sum.d[i] += from_zeros.d[i];
        sum.store(even_row, args.out.stride[1], written);
    }
}

// The blocks of a head and part take equal shares of the chunks of all later segments.
template <class C>
__global__ void __launch_bounds__(C::kWarps* kWarpSize,
                                  kIsHalf<typename C::T>&& C::kPaddedKeys <= 128 ? 2 : 1)
    correct_outputs(const __grid_constant__ SegmentArgs<C> args) {
    int share = blockIdx.x;
    const int strip = args.parts.split_off(share) * C::kWarps + ptx::warp(),
              head = args.heads.split_off(share);
    ptx::wait_for_previous_launch();
    const Totals totals = args.schedule.total();
    const int each = ceil_div(totals.later_chunks, args.shares), begin = share * each;
    const int end = min(begin + each, totals.later_chunks);
    if (strip * kStripColumns >= args.value_dim || begin >= end) return;
    int index = -1;  // The last segment that starts by `begin`.
    for (int tried = ptx::lane(); tried - ptx::lane() < totals.segments; tried += kWarpSize)
        index += __popc(__ballot_sync(
            kWholeWarp, tried < totals.segments && args.schedule.segment(tried).later_chunks <= begin));
    for (int done = begin; done < end; index++) {
        const Segment segment = args.schedule.segment(index);
        if (segment.index == 0) continue;
        TokenRun run = segment.run.from_chunk(done - segment.later_chunks);
        run.length = min(run.length, (end - done) * kChunkTokens);
        done += run.chunks();
        correct_strip(args, index, head, strip, run);
    }
}

}  // namespace cuspear::kda
