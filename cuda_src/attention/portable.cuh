// out = softmax(score(q k')) v for sm_80 and newer, a block for each job. It also serves float on every
// card, and short sequences. cp.async keeps kStages - 1 key tiles ahead. With one stage, which leaves room
// for larger tiles, k and v take turns instead: each arrives during the other's product.
//
// Options: those of problem.cuh and operand_tile.cuh; kWarps, kStages, kHoldsQueries, kSharedBytes.
#pragma once
#include "attention/operand_tile.cuh"
#include "attention/split_products.cuh"
#include "ptx/grid.cuh"

namespace cuspear::attention {

template <class C>
struct PortableArgs {
    View<const typename C::T, 4> q, k, v;  // [batch, head, token, channel]
    Problem<C> problem;
    // Blocks take the tiles of a band of heads from the last to the first. Under a causal mask that is the
    // longest first, so that the short ones fill the gaps at the end.
    Divisor band, tiles;
    int repeats;  // Of each tile: splits x runs of heads x batch.
    int run;      // Key heads that a block takes in turn. It is 1 unless kIsTiny.
};

template <class C>
struct Portable {
    using T = typename C::T;
    static constexpr int kThreads = C::kWarps * kWarpSize, kStrips = C::kRows / (16 * C::kWarps);
    // For sequences of a few tokens, where the time is that of the instructions around the products.
    static constexpr bool kIsTiny = C::kRows == 16 && C::kKeys == 16;
    // With 0, ptxas may spill to fit more blocks, as it does beside float or a mask read in pairs.
    static constexpr int kLeastResident = kIsHalf<T> && kKeyAlignment<typename C::Score> == 1 ? 0 : 1;
    using Products = ForwardProducts<C, kStrips>;
    using KeyTile = OperandTile<C, C::kKeys>;
    struct Shared {
        OperandTile<C, C::kRows> q;
        KeyTile k[C::kStages], v[C::kStages];
    };

    const PortableArgs<C>& args;
    Shared& shared;
    Job job;

    // Keys past the sequence's end become zeros.
    template <bool kLoadsKeys = true, bool kLoadsValues = true>
    INLINE void load(int step, int stage) const {
        const int first = job.first_key + step * Problem<C>::kStep, keys = job.keys - first,
                  dim = args.problem.dim;
        const auto copy = [&](auto whole) {
            const int token = job.key_offset + first;
            if constexpr (kLoadsKeys)
                load_keys<kThreads, C, whole>(shared.k[stage], args.k.at(job.key_batch, job.key_head, token),
                                              args.k.stride[2], keys, dim);
            if constexpr (kLoadsValues)
                load_keys<kThreads, C, whole>(shared.v[stage], args.v.at(job.key_batch, job.key_head, token),
                                              args.v.stride[2], keys, dim);
        };
        if (step < job.steps) {
            if (is_whole<C>(keys, dim)) {
                copy(Flag<true>{});
            } else {
                copy(Flag<false>{});
            }
        }
        ptx::commit_copies();
    }

    // All but the newest kPending groups of copies have landed, and every warp has finished what came before.
    template <int kPending = 0>
    static INLINE void sync() {
        ptx::wait_for_copies<kPending>();
        __syncthreads();
    }

    INLINE void attend(Strip<C> (&strips)[kStrips], int first_row) const {
        constexpr bool kAlternates = C::kStages == 1;
        Products products;
        if constexpr (kAlternates) load(0, 0);
#pragma unroll 1
        for (int step = 0; step < C::kStages - 1; step++) load(step, step);
        load_queries<kThreads>(shared.q, args.q, args.problem, job, kIsTiny ? job.rows : C::kRows);
        ptx::commit_copies();
        sync();
        products.begin(shared.q, first_row);
        const int my_steps = args.problem.steps_of_rows(job, first_row, 16 * kStrips);

        for (int step = 0, stage = 0; step < job.steps;
             step++, stage = stage + 1 == C::kStages ? 0 : stage + 1) {
            if constexpr (kAlternates) {
                if (step > 0) load<false, true>(step, 0);
            } else {
                load(step + C::kStages - 1, stage == 0 ? C::kStages - 1 : stage - 1);
            }
            const int first_key = job.first_key + step * Problem<C>::kStep;
            const bool is_needed = step < my_steps;
            typename Products::Scores s = {};
            const auto make_dots = [&] {
                UNROLLED_FOR (int i = 0; i < kStrips; i++) strips[i].scores.start_tile(s[i], first_key);
                products.scores(s, shared.q, first_row, shared.k[stage]);
            };
            if constexpr (kAlternates) {
                if (is_needed) make_dots();
                sync();
                load<true, false>(step + 1, 0);
            }
            if (is_needed) {
                if constexpr (!kAlternates) make_dots();
                Strip<C>::weigh_and_rescale(strips, s, first_key);
                products.add_values(strips, s, shared.v[stage]);
            }
            sync<kAlternates ? 0 : C::kStages - 2>();
        }
    }

    template <int... kIndex>
    INLINE void run() const {
        const int first_row = ptx::warp() * 16 * kStrips;
        Strip<C> strips[] = {Strip<C>(args.problem, job, first_row + 16 * kIndex, &shared + 1)...};
        if (job.steps > 0) attend(strips, first_row);
        UNROLLED_FOR (const Strip<C>& strip : strips) strip.store();
    }
};

template <class C>
__global__ void __launch_bounds__(Portable<C>::kThreads, Portable<C>::kLeastResident)
    portable(const __grid_constant__ PortableArgs<C> args) {
    using Block = Portable<C>;
    static_assert(Block::kStrips == 1 || Block::kStrips == 2);
    int rest = blockIdx.x;
    const int in_band = args.band.split_off(rest), tile = args.tiles.value - 1 - args.tiles.split_off(rest);
    rest = rest * args.band.value + in_band;
    ptx::wait_for_previous_launch();
    if (rest >= args.repeats) return;
    Block block = {args, dynamic_shared<typename Block::Shared, C::kSharedBytes - Strip<C>::kScratchBytes>(),
                   args.problem.template job<true>(tile, Block::kIsTiny ? rest * args.run : rest)};
    if (block.job.rows <= 0) return;
    if constexpr (Block::kIsTiny) {
#pragma unroll 1
        for (int i = 0; i < args.run; i++) {
            block.template run<0>();
            block.job.first_head += args.problem.packed_heads.value, block.job.key_head++;
        }
    } else if constexpr (Block::kStrips == 1) {
        block.template run<0>();
    } else {
        block.template run<0, 1>();
    }
}

}  // namespace cuspear::attention
