// A thread block that scans chunks: some value columns of one head, in one sequence after another.
//
// Its first kScanners warps each carry a strip of the state from chunk to chunk. kProducers others take turns
// to fill a ring with PreparedChunks: they prepare them on the spot or, if kPreparedAhead, fetch them from
// the blocks of chunk_ahead.cuh. The ring runs on into the next sequence, which keeps short ones quick.
//
// Options: kWarps, kScanners, kProducers, kStages, kRowsAhead, kSharedBytes, kPreparedAhead; and those of
// chunk_ahead.cuh.
#pragma once
#include "common/ring.cuh"
#include "common/shared_tile.cuh"
#include "kda/chunk_ahead.cuh"
#include "kda/chunk_state.cuh"
#include "ptx/grid.cuh"

namespace cuspear::kda {

// All the scans of a launch.
template <class C>
struct Scans {
    Inputs<C> inputs;
    Ahead<C> ahead;  // Without blocks, unless kPreparedAhead.
    Packing packing;
    Divisor heads;
    Divisor parts;  // Blocks across a head's strips.
    int strips;
    int stride;  // From one of a block's sequences to its next.
};

template <class C>
struct ScanBlock {
    using T = typename C::T;
    using Chunk = PreparedChunk<C::kPaddedKeys>;
    using Ring = ThreadRing<C::kStages>;
    // A producer must not get two turns of the ring ahead: barriers tell only odd turns from even ones.
    static_assert(C::kProducers <= C::kStages);
    static_assert(C::kProducers <=
                  (C::kScanners <= 2 ? C::kWarps / 4 * (4 - C::kScanners) : C::kWarps - C::kScanners));

    struct Shared {
        Chunk stages[C::kStages];
        StripRow rows[C::kScanners][C::kRowsAhead][2][kWarpSize];  // Each lane reads only what it copied.
        HeadBias<C> bias;
        Ring ring;
    };

    const Scans<C>& scans;
    Shared& shared;
    int warp, part, head, first_sequence;
    bool goes_back;
    typename Ring::Cursor at;

    // The whole of a kernel. Scanners call scan(block), and producers call finish(block, chunk, its tokens)
    // before they pass a chunk on.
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

        ScanBlock block(scans, warp);
        const int scanners = min(C::kScanners, scans.strips - block.part * C::kScanners);
        if (warp == 0) block.shared.ring.init(scanners);
        if (warp == 1 && !C::kPreparedAhead) block.shared.bias.load(scans.inputs.activations, block.head);
        __syncthreads();
        if (warp < scanners) {
            scan(block);
        } else if (warp >= C::kScanners && block.producer() < C::kProducers) {
            block.produce(finish);
        }
    }

    // Of a scanner.
    INLINE int strip() const { return part * C::kScanners + warp; }

    // This lane's part of the row of its even token, in the first chunk of `run`.
    template <class Element>
    INLINE Element* my_row(const View<Element, 4>& view, TokenRun run) const {
        return ptx::advance(view.at(run.batch, run.my_token(0), head),
                            strip() * kStripColumns + 4 * quad_lane());
    }

    // A scanner's way through a sequence. For each chunk it calls step(chunk, its strip of `given`), frees
    // the chunk, and calls write(the step's result, the chunk's index).
    template <bool kBack, class Step, class Write>
    INLINE void scan(TokenRun run, const View<const T, 4>& given, Step step, Write write) {
        const int chunks = run.chunks();
        const auto index_at = [&](int turn) { return kBack ? chunks - 1 - turn : turn; };
        const T* even_row = my_row(given, run.from_chunk(index_at(0)));
        const auto landing = [&](u32 turn, int odd) {
            return &shared.rows[warp][turn % C::kRowsAhead][odd][ptx::lane()];
        };
        const auto request = [&](int turn) {
            UNROLLED_FOR (int odd = 0; odd < 2; odd++) {
                const bool exists = (!kBack || turn < chunks) && run.from_chunk(index_at(turn)).has_mine(odd);
                ptx::copy_async<sizeof(StripRow)>(ptx::shared_address(landing(turn, odd)),
                                                  even_row + odd * given.stride[1],
                                                  exists ? sizeof(StripRow) : 0);
            }
            ptx::commit_copies();
            even_row = ptx::advance(even_row, (kBack ? -kChunkTokens : kChunkTokens) * given.stride[1]);
        };
        UNROLLED_FOR (int turn = 0; turn < C::kRowsAhead; turn++) request(turn);

#pragma unroll 1
        for (int turn = 0; turn < chunks; turn++, at.next()) {
            shared.ring.wait_until_full(at);
            ptx::wait_for_copies<C::kRowsAhead - 1>();
            const StripRow rows[2] = {*landing(turn, 0), *landing(turn, 1)};
            const auto result = step(shared.stages[at.stage], TokenStrip::from_rows<T>(rows));
            __syncwarp();
            shared.ring.release(at.stage);
            request(turn + C::kRowsAhead);
            write(result, index_at(turn));
        }
        ptx::wait_for_copies<0>();
    }

    // A scanner's strip of an optional state, or zeros. The next sequence's starts on its way into L2.
    template <class Float>
    INLINE StateStrip<C> load_state(const View<Float, 4>& states, int sequence) const {
        StateStrip<C> state;
        if (!states) return state;
        const float* stored = states.at(sequence, head, 0, strip() * kStripColumns);
        state.for_each(stored, states.stride, [](float& x, float given) { x = given; });
        if (sequence + scans.stride < scans.packing.count) {
            for (int channel = ptx::lane(); channel < C::kKeyDim; channel += kWarpSize)
                ptx::prefetch_to_l2(stored + scans.stride * states.stride[0] + channel * states.stride[2]);
        }
        return state;
    }

    INLINE void store_state(const View<float, 4>& states, int sequence, StateStrip<C>& state) const {
        if (!states) return;
        state.for_each(states.at(sequence, head, 0, strip() * kStripColumns), states.stride,
                       [](float x, float& stored) { stored = x; });
    }

  private:
    // A producer's place among the block's chunks.
    struct Place {
        int sequence, turn;
        TokenRun run;
    };

    INLINE ScanBlock(const Scans<C>& scans, int warp)
        : scans(scans), shared(dynamic_shared<Shared, C::kSharedBytes>()), warp(warp) {
        int scan = blockIdx.x - scans.ahead.blocks;
        part = scans.parts.split_off(scan);
        goes_back = C::kDirections == 2 && scan % 2 == 0;
        first_sequence = u32(scan) / C::kDirections;
        head = scans.heads.split_off(first_sequence);
    }

    // Which producer this warp is; kProducers or more for none. Warp w runs on scheduler w % 4, and one or
    // two scanners have theirs to themselves.
    INLINE int producer() const {
        if constexpr (C::kScanners > 2) return warp - C::kScanners;
        return warp % 4 < C::kScanners ? C::kProducers : warp - (warp / 4 + 1) * C::kScanners;
    }

    // Past the block's last chunk, the place has no tokens.
    INLINE void skip(Place& place, int chunks) const {
        for (place.turn += chunks; place.turn >= place.run.chunks();) {
            place.turn -= place.run.chunks();
            place.sequence += scans.stride;
            place.run = {};
            if (place.sequence >= scans.packing.count) break;
            place.run = TokenRun::of(scans.packing, place.sequence);
        }
    }
    INLINE int index_at(Place place) const {
        return goes_back && place.run.length ? place.run.chunks() - 1 - place.turn : place.turn;
    }

    template <class Finish>
    INLINE void produce(Finish finish) {
        const Preparer<C> preparer(scans.inputs, shared.bias, head);
        Place place = {first_sequence - scans.stride};
        skip(place, producer());
        if constexpr (!C::kPreparedAhead) preparer.prefetch(place.run.from_chunk(index_at(place)));
        for (at.skip(producer()); place.run.length > 0; at.skip(C::kProducers)) {
            const int sequence = place.sequence, index = index_at(place);
            const TokenRun tokens = place.run.from_chunk(index);
            Chunk& chunk = shared.stages[at.stage];
            skip(place, C::kProducers);
            shared.ring.wait_until_empty(at);
            if constexpr (C::kPreparedAhead) {
                scans.ahead.fetch(chunk, Slot<1>::first_of(scans.packing, sequence) + index, head);
            } else {
                preparer.prefetch(place.run.from_chunk(index_at(place)));
                preparer.prepare(chunk, chunk.solve, tokens);
            }
            __syncwarp();
            finish(*this, chunk, tokens);
            shared.ring.publish(at);
        }
    }
};

}  // namespace cuspear::kda
