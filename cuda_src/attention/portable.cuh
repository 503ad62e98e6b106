// out = softmax(score(q k')) v for sm_80 and newer, a block for each job. It also serves float on every
// card, and decoding, where blocks of one warp stream the cache. cp.async keeps kStages - 1 key tiles ahead.
//
// Options: those of problem.cuh; kWarps, kStages, kHoldsQueries, kSharedBytes.
#pragma once
#include "attention/warp_products.cuh"
#include "ptx/grid.cuh"

namespace cuspear::attention {

template <class C>
struct PortableArgs {
    View<const typename C::T, 4> q, k, v;  // [batch, head, token, channel], with 16-byte aligned rows.
    Problem<C> problem;
    Divisor tiles;
};

template <class C>
struct Portable {
    using T = typename C::T;
    static constexpr int kThreads = C::kWarps * kWarpSize, kStrips = C::kRows / (16 * C::kWarps);
    static constexpr int kPanel = C::kDim == 32 ? 32 : 128 / sizeof(T),
                         kColumns = ceil_div(C::kDim, kPanel) * kPanel;
    using Products = Either<kIsHalf<T>, TensorCoreProducts<C, kStrips>, FloatProducts<C>>;
    struct Shared {
        SharedTile<T, C::kRows, kColumns> q;
        SharedTile<T, C::kKeys, kColumns> k[C::kStages], v[C::kStages];
    };

    const PortableArgs<C>& args;
    Shared& shared;
    const Job job;

    INLINE void load_queries() const {
        constexpr int kChunk = 16 / sizeof(T), kChunks = C::kDim / kChunk;
        for (int i = threadIdx.x; i < C::kRows * kChunks; i += kThreads) {
            const int row = i / kChunks, channel = i % kChunks * kChunk;
            const Query query = args.problem.query(job, row);
            ptx::copy_async<16>(shared.q.address(row, channel),
                                args.q.at(query.batch, query.head, query.token) + channel,
                                clamp(args.problem.dim - channel, 0, kChunk) * sizeof(T));
        }
    }

    // Keys past the sequence's end become zeros.
    INLINE void load_keys(int step, int stage) const {
        const int first = job.first_key + step * C::kKeys, keys = job.keys - first, dim = args.problem.dim;
        const auto load = [&](auto whole) {
            const int token = job.key_offset + first;
            shared.k[stage].template copy_async<kThreads, whole>(
                args.k.at(job.key_batch, job.key_head, token), args.k.stride[2], keys, dim);
            shared.v[stage].template copy_async<kThreads, whole>(
                args.v.at(job.key_batch, job.key_head, token), args.v.stride[2], keys, dim);
        };
        if (step < job.steps) {
            if (keys >= C::kKeys && dim == kColumns) {
                load(Flag<true>{});
            } else {
                load(Flag<false>{});
            }
        }
        ptx::commit_copies();
    }

    INLINE void attend(Strip<C> (&strips)[kStrips], int first_row) const {
        Products products;
#pragma unroll 1
        for (int step = 0; step < C::kStages - 1; step++) load_keys(step, step);
        load_queries();
        ptx::commit_copies();
        ptx::wait_for_copies<0>();
        __syncthreads();
        products.begin(shared.q, first_row);

        for (int step = 0, stage = 0; step < job.steps;
             step++, stage = stage + 1 == C::kStages ? 0 : stage + 1) {
            load_keys(step + C::kStages - 1, stage == 0 ? C::kStages - 1 : stage - 1);
            const int first_key = job.first_key + step * C::kKeys;
            typename Products::Scores s = {};
            UNROLLED_FOR (Strip<C>& strip : strips) strip.start_tile(first_key);
            products.scores(s, shared.q, first_row, shared.k[stage]);
            UNROLLED_FOR (int i = 0; i < kStrips; i++) {
                strips[i].weigh(s[i], first_key);
                strips[i].rescale();
            }
            products.add_values(strips, s, shared.v[stage]);
            ptx::wait_for_copies<C::kStages - 2>();
            __syncthreads();  // The next tile has landed, and every warp has finished with this one.
        }
    }

    template <int... kIndex>
    INLINE void run() const {
        const int first_row = ptx::warp() * 16 * kStrips;
        Strip<C> strips[] = {Strip<C>(args.problem, job, first_row + 16 * kIndex)...};
        if (job.steps > 0) attend(strips, first_row);
        UNROLLED_FOR (const Strip<C>& strip : strips) strip.store();
    }
};

template <class C>
__global__ void __launch_bounds__(Portable<C>::kThreads)
    portable(const __grid_constant__ PortableArgs<C> args) {
    using Block = Portable<C>;
    static_assert(Block::kStrips == 1 || Block::kStrips == 2);
    int rest = blockIdx.x;
    const int tile = args.tiles.value - 1 - args.tiles.split_off(rest);  // If causal, the longest first.
    ptx::wait_for_previous_launch();
    const Block block = {args, dynamic_shared<typename Block::Shared, C::kSharedBytes>(),
                         args.problem.template job<true>(tile, rest)};
    if (block.job.rows <= 0) return;
    if constexpr (Block::kStrips == 1) {
        block.template run<0>();
    } else {
        block.template run<0, 1>();
    }
}

}  // namespace cuspear::attention
