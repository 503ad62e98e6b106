// A thread block that scans chunks: some value columns of one head, in one sequence after another; or, if
// kDealt, the stints that a Schedule gives it.
//
// Its first warps, the scanners, each carry a strip of the state from chunk to chunk. Up to kProducers others
// take turns to fill a ring with PreparedChunks: they prepare them on the spot or, if kPreparedAhead, fetch
// them from the blocks of chunk_ahead.cuh. The ring runs on into the next stint, which keeps short ones
// quick.
//
// Options: kWarps, kScanners, kProducers, kStages, kRowsAhead, kSharedBytes, kPreparedAhead, kDealt; and
// those of chunk_ahead.cuh.
#pragma once
#include "common/ring.cuh"
#include "common/shared_tile.cuh"
#include "kda/chunk_ahead.cuh"
#include "kda/chunk_state.cuh"
#include "kda/schedule.cuh"
#include "ptx/grid.cuh"

namespace cuspear::kda {

// All the scans of a launch.
template <class C>
struct Scans {
    Inputs<C> inputs;
    Ahead<C> ahead;     // Without blocks, unless kPreparedAhead.
    Schedule schedule;  // If kDealt.
    Packing packing;
    Divisor heads;
    Divisor parts;  // Blocks across a head's strips, unless kDealt.
    int stride;     // From one of a block's sequences to its next, likewise.
    int value_dim;
    int skipped;  // Sequences of up to this many tokens are left out.
};

template <class C>
struct ScanBlock {
    using T = typename C::T;
    using Chunk = ChunkOf<C>;
    using Ring = ThreadRing<C::kStages>;
    // A producer must not get two turns of the ring ahead: barriers tell only odd turns from even ones.
    static_assert(C::kProducers <= C::kStages);

    struct Shared {
        Chunk stages[C::kStages];
        StripRow<T> rows[C::kScanners][C::kRowsAhead][2][kWarpSize];  // Each lane reads only what it copied.
        HeadBias<C> biases[C::kProducers];
        Ring ring;
        Route routes[C::kDealt ? C::kWarps : 1];
        Stint parked[C::kWarps][2];
    };

    const Scans<C>& scans;
    Shared& shared;
    int warp;
    Stint stint;
    typename Ring::Cursor at;

    // The whole of a kernel. Scanners call scan(block) for each stint, and producers call finish(stint,
    // chunk, its tokens) before they pass a chunk on.
    template <class Scan, class Finish>
    static INLINE void run(const Scans<C>& scans, Scan scan, Finish finish) {
        const int warp = ptx::warp();
        ptx::wait_for_previous_launch();
        if constexpr (C::kPreparedAhead) {
            if (blockIdx.x < scans.ahead.blocks) {
                auto& scratch = dynamic_shared<typename Ahead<C>::Scratch[C::kWarps], C::kSharedBytes>();
                scans.ahead.prepare(scans.inputs, scans.packing, scratch[warp]);
                return;
            }
        }

        ScanBlock block = {scans, dynamic_shared<Shared, C::kSharedBytes>(), warp};
        block.stint = block.first_stint();
        if (warp == 0) block.shared.ring.init(block.scanners());
        __syncthreads();
        if (warp < block.scanners()) {
            for (; block.stint.exists(); block.stint = block.stint_after(block.stint)) {
                if (block.columns() > 0) {
                    scan(block);
                } else {
                    block.let_chunks_pass();
                }
            }
        } else if (block.producer() < block.producers()) {
            block.produce(finish);
        }
    }

    // Of a scanner: its strip, and how many columns exist from that one's first on.
    INLINE int strip() const { return stint.part * scanners() + warp; }
    INLINE int columns() const {
        return (stint.kind == Piece::kTransition ? C::kKeyDim : scans.value_dim) - strip() * kStripColumns;
    }

    // This lane's part of the row of its even token, in the first chunk of `run`.
    template <class Element>
    INLINE Element* my_row(const View<Element, 4>& view, TokenRun run) const {
        return ptx::advance(view.at(run.batch, run.my_token(0), stint.head),
                            strip() * kStripColumns + 4 * quad_lane());
    }

    // A scanner's way through its stint. For each chunk it calls step(chunk, its strip of `given`), frees the
    // chunk, and calls write(the step's result, the chunk's index). A transition is given zeros.
    template <bool kBack, class Step, class Write>
    INLINE void scan(const View<const T, 4>& given, Step step, Write write) {
        const TokenRun run = stint.run;
        const int turns = stint.end - stint.begin, first = stint.chunk_at(stint.begin);
        const int bytes =
            stint.kind == Piece::kTransition ? 0 : clamp(columns() - 4 * quad_lane(), 0, 4) * sizeof(T);
        const auto index_at = [&](int turn) { return kBack ? first - turn : first + turn; };
        const T* even_row = my_row(given, run.from_chunk(first));
        const auto landing = [&](u32 turn, int odd) {
            return &shared.rows[warp][turn % C::kRowsAhead][odd][ptx::lane()];
        };
        const auto request = [&](int turn) {
            UNROLLED_FOR (int odd = 0; odd < 2; odd++) {
                const bool exists = (!kBack || turn < turns) && run.from_chunk(index_at(turn)).has_mine(odd);
                ptx::copy_async<sizeof(StripRow<T>)>(ptx::shared_address(landing(turn, odd)),
                                                     even_row + odd * given.stride[1], exists ? bytes : 0);
            }
            ptx::commit_copies();
            even_row = ptx::advance(even_row, (kBack ? -kChunkTokens : kChunkTokens) * given.stride[1]);
        };
        UNROLLED_FOR (int turn = 0; turn < C::kRowsAhead; turn++) request(turn);

        with_parked(stint, stint, [&] {
#pragma unroll 1
            for (int turn = 0; turn < turns; turn++, at.next()) {
                shared.ring.wait_until_full(at);
                ptx::wait_for_copies<C::kRowsAhead - 1>();
                const StripRow<T> rows[2] = {*landing(turn, 0), *landing(turn, 1)};
                const auto result = step(shared.stages[at.stage], TokenStrip::from_rows<T>(rows));
                __syncwarp();
                shared.ring.release(at.stage);
                request(turn + C::kRowsAhead);
                write(result, index_at(turn));
            }
            ptx::wait_for_copies<0>();
        });
    }

    // The strip that a scanner begins its stint with: the one handed over, or that of an optional state, or
    // zeros. The next stint's starts on its way into L2.
    template <class Float>
    INLINE StateStrip<C> load_state(const View<Float, 4>& states) const {
        StateStrip<C> state;
        if (C::kDealt && stint.begin > 0) {
            ptx::wait_for_flag(scans.schedule.ready.at(blockIdx.x - 1, warp));
            state.load_by_columns(scans.schedule.handed_over.at(blockIdx.x - 1, warp));
        } else if (stint.kind == Piece::kTransition) {
            state.set_to_identity(strip() * kStripColumns);
        } else if (states && stint.kind == Piece::kFromStart) {
            state.for_each(states.at(stint.sequence, stint.head, 0, strip() * kStripColumns), states.stride,
                           columns(), [](float& x, float given) { x = given; });
        }
        if (states) prefetch_state(states, stint_after(stint));
        return state;
    }

    // Hands the strip over if the piece goes on, and says whether it did.
    INLINE bool hand_over(const StateStrip<C>& state) const {
        if (!C::kDealt || stint.end == stint.run.chunks()) return false;
        state.store_by_columns(scans.schedule.handed_over.at(blockIdx.x, warp));
        __syncwarp();
        if (ptx::lane() == 0) ptx::raise_flag(scans.schedule.ready.at(blockIdx.x, warp));
        return true;
    }

    INLINE void store_state(const View<float, 4>& states, int row, StateStrip<C>& state, int columns) const {
        if (!states) return;
        state.for_each(states.at(row, stint.head, 0, strip() * kStripColumns), states.stride, columns,
                       [](float x, float& stored) { stored = x; });
    }

  private:
    INLINE Stint first_stint() const {
        if constexpr (C::kDealt) return shared.routes[warp].start(scans.schedule);
        int scan = blockIdx.x - scans.ahead.blocks;
        Stint first = {};
        first.part = scans.parts.split_off(scan);
        first.goes_back = C::kDirections == 2 && scan % 2 == 0;
        first.sequence = u32(scan) / C::kDirections;
        first.head = scans.heads.split_off(first.sequence);
        first.sequence -= scans.stride, first.segment = -1;
        return stint_after(first);
    }
    INLINE Stint stint_after(Stint stint) const {
        if constexpr (C::kDealt) return shared.routes[warp].after(scans.schedule, stint);
        do {
            stint.sequence += scans.stride;
            if (stint.sequence >= scans.packing.count) return stint.index = -1, stint;
            stint.run = TokenRun::of(scans.packing, stint.sequence);
        } while (stint.run.length <= scans.skipped);
        stint.begin = 0, stint.end = stint.run.chunks();
        return stint;
    }

    INLINE int scanners() const { return C::kDealt ? shared.routes[warp].scanners : C::kScanners; }

    // Does `work`, which needs every register, with the stints out of the way.
    template <class Work>
    INLINE void with_parked(Stint& first, Stint& second, Work work) const {
        Stint(&parked)[2] = shared.parked[warp];
        __syncwarp();
        if (ptx::fresh_lane() == 0) parked[0] = first, parked[1] = second;
        __syncwarp();
        work();
        first = parked[0], second = parked[1];
    }

    INLINE void let_chunks_pass() {
#pragma unroll 1
        for (int turn = stint.begin; turn < stint.end; turn++, at.next()) {
            shared.ring.wait_until_full(at);
            shared.ring.release(at.stage);
        }
    }

    template <class Float>
    INLINE void prefetch_state(const View<Float, 4>& states, const Stint& next) const {
        const int column = (next.part * scanners() + warp) * kStripColumns;
        if (!next.exists() || next.kind != Piece::kFromStart || column >= scans.value_dim) return;
        for (int channel = ptx::fresh_lane(); channel < C::kKeyDim; channel += kWarpSize)
            ptx::prefetch_to_l2(states.at(next.sequence, next.head, channel, column));
    }

    // Which producer this warp is; producers() or more for none. Warp w runs on scheduler w % 4, and one or
    // two scanners have theirs to themselves.
    INLINE int producer() const {
        if constexpr (C::kDealt || C::kScanners > 2) return warp - scanners();
        return warp % 4 < C::kScanners ? C::kProducers : warp - (warp / 4 + 1) * C::kScanners;
    }
    INLINE int producers() const { return min(C::kProducers, C::kWarps - scanners()); }

    // A producer's stint begins at the turn that it does next.
    INLINE void skip(int turns) {
        for (stint.begin += turns; stint.exists() && stint.begin >= stint.end;) {
            const int beyond = stint.begin - stint.end;
            stint = stint_after(stint);
            stint.begin += beyond;
        }
    }
    static INLINE int next_chunk(const Stint& stint) {
        return C::kDirections == 2 ? stint.chunk_at(stint.begin) : stint.begin;
    }
    INLINE void prefetch_chunk() const {
        if (!C::kPreparedAhead && stint.exists())
            Preparer<C>::prefetch(scans.inputs, stint.head, stint.run.from_chunk(next_chunk(stint)));
    }

    template <class Finish>
    INLINE void produce(Finish finish) {
        HeadBias<C>& bias = shared.biases[producer()];
        int head_of_bias = -1;
        skip(producer());
        prefetch_chunk();
        for (at.skip(producer()); stint.exists(); at.skip(producers())) {
            Stint now = stint;
            const int index = next_chunk(now);
            const TokenRun tokens = now.run.from_chunk(index);
            Chunk& chunk = shared.stages[at.stage];
            skip(producers());
            if constexpr (C::kPreparedAhead) {
                shared.ring.wait_until_empty(at);
                scans.ahead.fetch(chunk, Slot<1>::first_of(scans.packing, now.sequence) + index, now.head);
            } else {
                const Preparer<C> preparer = {scans.inputs, bias, now.head};
                if (now.head != head_of_bias) bias.load(scans.inputs.activations, head_of_bias = now.head);
                __syncwarp();
                shared.ring.wait_until_empty(at);
                prefetch_chunk();
                with_parked(now, stint, [&] { preparer.prepare(chunk, chunk.solve, tokens); });
            }
            __syncwarp();
            finish(now, chunk, now.run.from_chunk(next_chunk(now)));
            shared.ring.publish(at);
        }
    }
};

}  // namespace cuspear::kda
