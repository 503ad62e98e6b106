// The delta rule over whole sequences. A block takes some value columns of one sequence and head.
//
// Its first kScanners warps each carry a strip of the state from chunk to chunk. kProducers others take turns
// to fill a ring with PreparedChunks: they prepare them on the spot or, if kPreparedAhead, fetch them from
// the blocks of chunk_ahead.cuh.
//
// Options: kWarps, kScanners, kProducers, kStages, kSharedBytes, kPreparedAhead, kValuesAhead; and those of
// chunk_ahead.cuh.
#pragma once
#include "common/ring.cuh"
#include "common/shared_tile.cuh"
#include "kda/chunk_ahead.cuh"
#include "kda/chunk_state.cuh"
#include "ptx/grid.cuh"

namespace cuspear::kda {

template <class C>
struct ChunkScanArgs {
    ChunkInputs<C> inputs;
    Ahead<C> ahead;  // Without blocks, unless kPreparedAhead.
    View<const typename C::T, 4> v;
    View<typename C::T, 4> out;
    View<float, 4> state;  // Optional.
    Packing packing;
    int heads, parts;  // Blocks for each head.
};

template <class C>
struct ChunkScan {
    using T = typename C::T;
    using Chunk = PreparedChunk<C::kKeyDim>;
    using Ring = ThreadRing<C::kStages>;
    static constexpr int kValuesAhead = C::kValuesAhead;  // Chunks of v that a scanner has asked for.
    // A producer must not get two turns of the ring ahead: barriers tell only odd turns from even ones.
    static_assert(C::kProducers <= C::kStages);
    static_assert(C::kProducers <=
                  (C::kScanners < 4 ? C::kWarps / 4 * (4 - C::kScanners) : C::kWarps - C::kScanners));

    struct Shared {
        Chunk stages[C::kStages];
        StripRow values[C::kScanners][kValuesAhead][2][kWarpSize];  // Each lane reads only what it copied.
        HeadBias<C> bias;
        Ring ring;
    };

    const ChunkScanArgs<C>& args;
    Shared& shared;
    int sequence, head, part;
    TokenRun run;

    INLINE ChunkScan(const ChunkScanArgs<C>& args, Shared& shared) : args(args), shared(shared) {
        const u32 index = blockIdx.x - args.ahead.blocks;
        part = index % args.parts;
        head = index / args.parts % args.heads;
        sequence = index / args.parts / args.heads;
        run = TokenRun::of(args.packing, sequence);
    }

    // Which producer a warp is; kProducers or more for none. Warp w runs on scheduler w % 4, and while there
    // are schedulers to spare, the scanners have theirs to themselves.
    static INLINE int producer_of(int warp) {
        constexpr int kSpare = 4 - C::kScanners;
        if constexpr (kSpare <= 0) return warp - C::kScanners;
        return warp % 4 < C::kScanners ? C::kProducers : warp / 4 * kSpare + warp % 4 - C::kScanners;
    }

    // Calls fill(stage, chunk's index) for each of this producer's chunks.
    template <class Fill>
    INLINE void take_turns(int producer, Fill fill) const {
        typename Ring::Cursor at;
        at.skip(producer);
        for (int index = producer; index < run.chunks(); index += C::kProducers, at.skip(C::kProducers)) {
            shared.ring.wait_until_empty(at);
            fill(shared.stages[at.stage], index);
            __syncwarp();
            shared.ring.publish(at);
        }
    }

    INLINE void produce(int producer) const {
        if constexpr (C::kPreparedAhead) {
            const int first = first_slot(args.packing, sequence);
            take_turns(producer,
                       [&](Chunk& stage, int index) { args.ahead.fetch(stage, first + index, head); });
        } else {
            const Preparer<C> preparer(args.inputs, shared.bias, head);
            preparer.prefetch(run.from_chunk(producer));
            take_turns(producer, [&](Chunk& stage, int index) {
                preparer.prefetch(run.from_chunk(index + C::kProducers));
                preparer.prepare(stage, stage.solve, run.from_chunk(index));
            });
        }
    }

    INLINE int first_column(int scanner) const { return (part * C::kScanners + scanner) * kStripColumns; }

    // Where this lane's even token of the first chunk lies in v or out.
    template <class Element>
    INLINE Element* my_row(const View<Element, 4>& view, int scanner) const {
        return ptx::advance(view.at(run.batch, run.my_token(0), head),
                            first_column(scanner) + 4 * quad_lane());
    }

    INLINE void scan(int scanner) const {
        auto& values = shared.values[scanner];
        const T* v = my_row(args.v, scanner);
        const auto request_values = [&](int index) {
            UNROLLED_FOR (int odd = 0; odd < 2; odd++) {
                const u32 target = ptx::shared_address(&values[u32(index) % kValuesAhead][odd][ptx::lane()]);
                const int bytes = run.from_chunk(index).has_mine(odd) ? sizeof(StripRow) : 0;
                ptx::copy_async<sizeof(StripRow)>(target, v + odd * args.v.stride[1], bytes);
            }
            ptx::commit_copies();
            v = ptx::advance(v, kChunkTokens * args.v.stride[1]);
        };
        UNROLLED_FOR (int index = 0; index < kValuesAhead; index++) request_values(index);

        StateStrip<T, C::kKeyDim> state;
        const auto stored = [&](int channel, int column) {
            return args.state.at(sequence, head, channel, first_column(scanner) + column);
        };
        if (args.state)
            state.for_each([&](float& x, int channel, int column) { x = *stored(channel, column); });

        T* out = my_row(args.out, scanner);
        typename Ring::Cursor at;
#pragma unroll 1
        for (int index = 0; index < run.chunks(); index++, at.next()) {
            shared.ring.wait_until_full(at);
            ptx::wait_for_copies<kValuesAhead - 1>();
            const auto& landed = values[u32(index) % kValuesAhead];
            StripRow rows[2] = {landed[0][ptx::lane()], landed[1][ptx::lane()]};
            state.advance(shared.stages[at.stage], TokenStrip::from_rows<T>(rows)).template to_rows<T>(rows);
            __syncwarp();
            shared.ring.release(at.stage);
            request_values(index + kValuesAhead);
            UNROLLED_FOR (int odd = 0; odd < 2; odd++) {
                auto* target = reinterpret_cast<StripRow*>(out + odd * args.out.stride[1]);
                if (run.from_chunk(index).has_mine(odd)) *target = rows[odd];
            }
            out = ptx::advance(out, kChunkTokens * args.out.stride[1]);
        }
        ptx::wait_for_copies<0>();
        if (args.state)
            state.for_each([&](float x, int channel, int column) { *stored(channel, column) = x; });
    }

    // For the tokens past the last packed sequence.
    INLINE void write_zeros(int scanner) const {
        for (int row = quad(); row < run.length; row += kWarpSize / 4) {
            T* target = args.out.at(0, run.token + row, head) + first_column(scanner) + 4 * quad_lane();
            *reinterpret_cast<StripRow*>(target) = {};
        }
    }
};

template <class C>
__global__ void __launch_bounds__(C::kWarps* kWarpSize, 1)
    chunk_scan(const __grid_constant__ ChunkScanArgs<C> args) {
    const int warp = ptx::warp();
    ptx::wait_for_previous_launch();
    if constexpr (C::kPreparedAhead) {
        if (blockIdx.x < args.ahead.blocks) {
            auto& scratch = dynamic_shared<typename Ahead<C>::Scratch[C::kWarps], C::kSharedBytes>();
            args.ahead.prepare(args.inputs, args.packing, args.heads, scratch[warp]);
            return;
        }
    }

    auto& shared = dynamic_shared<typename ChunkScan<C>::Shared, C::kSharedBytes>();
    const ChunkScan<C> block(args, shared);
    if (block.run.length == 0) return;
    if (warp == 0) shared.ring.init(C::kScanners);
    if (warp == 1 && !C::kPreparedAhead) shared.bias.load(args.inputs.activations, block.head);
    __syncthreads();

    if (block.sequence == args.packing.count) {
        if (warp < C::kScanners) block.write_zeros(warp);
    } else if (warp < C::kScanners) {
        block.scan(warp);
    } else if (block.producer_of(warp) < C::kProducers) {
        block.produce(block.producer_of(warp));
    }
}

}  // namespace cuspear::kda
