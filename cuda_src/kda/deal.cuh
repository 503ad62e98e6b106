// Writes a Schedule, by one thread block. Time is counted in the chunks of a block with all its scanners.
//
// A sequence that is longer than a share would keep the card waiting. There are two remedies, and both add
// work: blocks with fewer scanners, and segments (see segments.cuh). Each thread works out how long the
// launch would take in one Manner, and the quickest is taken.
//
// Options: kThreads, which is more than twice the blocks that are dealt to.
#pragma once
#include "kda/schedule.cuh"
#include "ptx/grid.cuh"

namespace cuspear::kda {

constexpr int kWhole = 1 << 30;  // More chunks than any sequence has.

// In percent of a chunk.
struct Costs {
    int narrow_chunk;
    int correction;  // Of a chunk of a later segment.
    int join;        // For each segment of the longest sequence.
};

struct DealArgs {
    Schedule schedule;
    Packing packing;
    int skipped;  // Sequences of up to this many tokens get no pieces.
    int blocks, heads, directions;
    int scanners, narrow_scanners;
    int value_strips, key_strips;
    int start_chunks;  // What it costs to begin a piece.
    Costs costs;
};

// A place in the line of one head, and in the tables.
struct Tally {
    i64 time;
    int pieces, segments, later_chunks;

    INLINE Tally operator+(const Tally& other) const {
        return {time + other.time, pieces + other.pieces, segments + other.segments,
                later_chunks + other.later_chunks};
    }
    INLINE Tally from_lane_below(int distance) const {
        const auto up = [&](auto x) { return __shfl_up_sync(kWholeWarp, x, distance); };
        return {up(time), up(pieces), up(segments), up(later_chunks)};
    }
};

struct PlacedSequence {
    int sequence;
    TokenRun run;
    Tally start;
};

// How sequences are made into pieces.
struct Manner {
    int scanners;
    int most_chunks;  // Of a piece.
    int start_chunks;
    int parts, value_pieces, transition_pieces;  // Of a segment.

    static INLINE Manner of(const DealArgs& args, int scanners) {
        const int parts = ceil_div(args.value_strips, scanners);
        return {scanners,
                kWhole,
                args.start_chunks,
                parts,
                args.directions * parts,
                ceil_div(args.key_strips, scanners)};
    }

    // Of a sequence.
    INLINE Tally tally(int chunks) const {
        const int later = chunks > most_chunks ? (chunks - 1) / most_chunks : 0;
        const int later_chunks = max(chunks - most_chunks, 0);
        const int pieces = (1 + later) * value_pieces + later * transition_pieces;
        const i64 turns = i64(max(chunks, 1)) * value_pieces + i64(later_chunks) * transition_pieces;
        return {turns + i64(pieces) * start_chunks, pieces, later ? 1 + later : 0, later_chunks};
    }

    // The segment that is under way at `time` from a sequence's start.
    INLINE int segment_at(i64 time) const {
        const i64 each = most_chunks + start_chunks, first = each * value_pieces;
        return time < first ? 0 : 1 + (time - first) / (each * (value_pieces + transition_pieces));
    }

    // Calls visit(piece, its place, its segment) for those of one segment, or of a sequence that stays whole.
    template <class Visit>
    INLINE void for_each_piece(const PlacedSequence& placed, int index, Visit visit) const {
        const int segments = tally(placed.run.chunks()).segments;
        Tally at = index ? placed.start + tally(index * most_chunks) : placed.start;
        Piece piece = {placed.run.from_chunk(index * most_chunks), placed.sequence};
        piece.segment = segments ? placed.start.segments + index : -1;
        if (index + 1 < segments) piece.run.length = most_chunks * kChunkTokens;
        const Segment segment = {piece.run, placed.sequence, index, segments, at.later_chunks};
#pragma unroll 1
        for (int i = 0; i < value_pieces + (index ? transition_pieces : 0); i++) {
            const bool is_transition = i >= value_pieces;
            piece.kind = is_transition ? Piece::kTransition : index ? Piece::kFromZeros : Piece::kFromStart;
            piece.goes_back = !is_transition && i >= parts;
            piece.part = is_transition ? i - value_pieces : piece.goes_back ? i - parts : i;
            visit(piece, at, segment);
            at.time += piece.turns() + start_chunks, at.pieces++;
        }
    }
};

template <class C>
struct Dealer {
    static constexpr int kThreads = C::kThreads, kWarps = kThreads / kWarpSize;

    struct Shared {
        Tally starts[kThreads + 1];  // Of each thread's sequences.
        Tally warp_sums[kWarps];
        int long_ones[kThreads], long_count;  // The chunks of sequences that exceed a share.
        int longest;
        u32 quickest;  // A time as a float, with a thread in its low bits.
    };

    const DealArgs& args;
    Shared& shared;

    INLINE void deal() {
        if (threadIdx.x == 0) shared.long_count = 0, shared.longest = 1, shared.quickest = ~0u;
        const Manner plain = Manner::of(args, args.scanners);
        find_starts(plain);
        const Manner manner = choose_manner(plain);
        if (manner.scanners != plain.scanners || manner.most_chunks < shared.longest) find_starts(manner);

        const Schedule& schedule = args.schedule;
        const Tally total = shared.starts[kThreads];
        const auto write = [&](const Piece& piece, const Tally& at, const Segment& segment) {
            schedule.piece(at.pieces) = piece;
            if (piece.segment >= 0) schedule.segment(piece.segment) = segment;
        };
        if (threadIdx.x == 0)
            schedule.total() = {total.pieces, manner.scanners, total.segments, total.later_chunks};
        for_each_placed(manner, threadIdx.x, [&](const PlacedSequence& placed) {
            if (placed.run.chunks() <= manner.most_chunks) manner.for_each_piece(placed, 0, write);
        });
        // Segments are written from the last thread down and cuts from the first up, so both at once.
        if (const int segment = kThreads - 1 - threadIdx.x; segment < total.segments) {
            const auto placed = find(manner, [&](const Tally& at) { return at.segments <= segment; });
            manner.for_each_piece(placed, segment - placed.start.segments, write);
        }
        if (threadIdx.x <= args.blocks)
            schedule.cut(threadIdx.x) =
                cut_at(manner, threadIdx.x * share(manner, total.time, shared.longest));
        for (int i = threadIdx.x; i < args.blocks * args.scanners; i += kThreads) schedule.ready.data[i] = 0;
    }

  private:
    // Each thread has some consecutive sequences.
    template <class Visit>
    INLINE void for_each_sequence(int thread, Visit visit) const {
        const int each = ceil_div(args.packing.count, kThreads);
#pragma unroll 1
        for (int sequence = thread * each; sequence < min((thread + 1) * each, args.packing.count);
             sequence++) {
            const TokenRun run = TokenRun::of(args.packing, sequence);
            if (run.length > args.skipped) visit(sequence, run);
        }
    }
    template <class Visit>
    INLINE void for_each_placed(const Manner& manner, int thread, Visit visit) const {
        Tally at = shared.starts[thread];
        for_each_sequence(thread, [&](int sequence, TokenRun run) {
            visit(PlacedSequence{sequence, run, at});
            at = at + manner.tally(run.chunks());
        });
    }

    // The last sequence whose start `is_reached`, which the line's end must not be.
    template <class IsReached>
    INLINE PlacedSequence find(const Manner& manner, IsReached is_reached) const {
        int owner = 0;
#pragma unroll 1
        for (int step = kThreads / 2; step > 0; step /= 2)
            owner += is_reached(shared.starts[owner + step]) ? step : 0;
        PlacedSequence found = {};
        for_each_placed(manner, owner, [&](const PlacedSequence& placed) {
            if (is_reached(placed.start)) found = placed;
        });
        return found;
    }

    INLINE i64 share(const Manner& manner, i64 time, int longest) const {
        return max(ceil_div(time * args.heads, args.blocks),
                   i64(min(longest, manner.most_chunks) + args.start_chunks));
    }

    INLINE void find_starts(const Manner& manner) {
        Tally sum = {};
        int longest = 0;
        for_each_sequence(threadIdx.x, [&](int, TokenRun run) {
            sum = sum + manner.tally(run.chunks());
            longest = max(longest, run.chunks());
        });
        UNROLLED_FOR (int distance = 1; distance < kWarpSize; distance *= 2) {
            const Tally below = sum.from_lane_below(distance);
            if (ptx::lane() >= distance) sum = sum + below;
        }
        if (ptx::lane() == kWarpSize - 1) shared.warp_sums[threadIdx.x / kWarpSize] = sum;
        __syncthreads();
#pragma unroll 1
        for (int warp = 0; warp < threadIdx.x / kWarpSize; warp++) sum = sum + shared.warp_sums[warp];
        shared.starts[threadIdx.x + 1] = sum;
        if (threadIdx.x == 0) shared.starts[0] = {};
        if (longest > 1) atomicMax(&shared.longest, longest);
        __syncthreads();
    }

    // No piece is cut shorter than a plain share, which bounds the number of segments.
    INLINE Manner candidate(Manner plain, int thread, int share) const {
        if (thread == 1) return Manner::of(args, args.narrow_scanners);
        if (thread > 1 && args.schedule.segments)
            plain.most_chunks = min(share + i64(share) * (thread - 2) / 32, i64(kWhole));
        return plain;
    }

    INLINE Manner choose_manner(const Manner& plain) {
        const i64 plain_time = shared.starts[kThreads].time, plain_share = share(plain, plain_time, 1);
        const int longest = shared.longest;
        if (longest <= plain_share) return plain;
        for_each_sequence(threadIdx.x, [&](int, TokenRun run) {
            if (run.chunks() > plain_share) shared.long_ones[atomicAdd(&shared.long_count, 1)] = run.chunks();
        });
        __syncthreads();

        const Manner mine = candidate(plain, threadIdx.x, plain_share);
        float time = 0.f;
        if (mine.scanners != plain.scanners) {
            const float more = float(mine.value_pieces) / plain.value_pieces;
            time = args.costs.narrow_chunk * fmaxf(more * plain_share, longest + args.start_chunks);
        } else {
            Tally sum = {plain_time};
#pragma unroll 1
            for (int i = 0; i < shared.long_count; i++) {
                sum = sum + mine.tally(shared.long_ones[i]);
                sum.time -= plain.tally(shared.long_ones[i]).time;
            }
            const float corrected = float(sum.later_chunks) * args.heads / args.blocks;
            time = 100.f * share(mine, sum.time, longest) + args.costs.correction * corrected +
                   float(args.costs.join) * mine.tally(longest).segments;
        }
        const u32 least =
            __reduce_min_sync(kWholeWarp, __float_as_uint(time) / kThreads * kThreads + threadIdx.x);
        if (ptx::lane() == 0) atomicMin(&shared.quickest, least);
        __syncthreads();
        return candidate(plain, shared.quickest % kThreads, plain_share);
    }

    INLINE Cut cut_at(const Manner& manner, i64 time) const {
        const Tally total = shared.starts[kThreads];
        Cut cut = {args.heads - 1, total.pieces - 1, 0};
        if (time >= total.time * args.heads) return cut;
        cut.head = time / total.time;
        time -= cut.head * total.time;
        const auto placed = find(manner, [&](const Tally& at) { return at.time <= time; });
        const int segment = manner.segment_at(time - placed.start.time);
        manner.for_each_piece(placed, segment, [&](const Piece& piece, const Tally& at, const Segment&) {
            if (at.time > time) return;
            cut.piece = at.pieces;
            cut.turn = min(at.time + args.start_chunks + piece.turns() - time, i64(piece.turns()));
        });
        return cut;
    }
};

template <class C>
__global__ void __launch_bounds__(C::kThreads) deal(const __grid_constant__ DealArgs args) {
    __shared__ typename Dealer<C>::Shared shared;
    // Narrow scans that start while this block still holds an SM were measured to take a third longer.
    ptx::wait_for_previous_launch_and_hold_next();
    Dealer<C>{args, shared}.deal();
}

}  // namespace cuspear::kda
