// Attention for up to 16 rows, as in decoding, where the time is that of reading the cache.
//
// A job belongs to a cluster of kCluster blocks, whose warps take its key tiles in turn. Each warp streams
// its tiles through stages of its own with cp.async, so the main loop has no barrier. The warps' sums are
// then joined in a fixed order: first within each block, and then in the block that owns the row, row %
// kCluster. That costs a third of what a launch of combine.cuh does.
//
// Options: those of problem.cuh and operand_tile.cuh; kWarps, kCluster, kStages, kHoldsQueries, kSharedBytes.
#pragma once
#include "attention/operand_tile.cuh"
#include "attention/split_products.cuh"
#include "ptx/cluster.cuh"
#include "ptx/grid.cuh"

namespace cuspear::attention {

template <class C>
struct DecodeArgs {
    View<const typename C::T, 4> q, k, v;  // [batch, head, token, channel]
    Problem<C> problem;
    Divisor repeats;  // Of each tile: splits x heads x batch.
};

// Four channels of several RowSums together, as in combine.cuh.
struct JoinedSums {
    float out[4] = {}, peak = -kInfinity, total = 0.f;

    template <int kCount, int kDim>
    INLINE JoinedSums(const RowSums<kDim> (&parts)[kCount], int channel, float rate) {
        UNROLLED_FOR (const auto& part : parts) peak = fmaxf(peak, part.peak);
        UNROLLED_FOR (const auto& part : parts) {
            const float share = share_of_part(part.peak, peak, rate);
            float four[4];
            load_run<4>(four, part.out + channel);
            total = fmaf(share, part.total, total);
            UNROLLED_FOR (int i = 0; i < 4; i++) out[i] = fmaf(share, four[i], out[i]);
        }
    }
};

template <class C>
struct Decode {
    using T = typename C::T;
    using Sums = RowSums<C::kDim>;
    using KeyTile = OperandTile<C, C::kKeys>;
    static constexpr int kThreads = C::kWarps * kWarpSize, kTurns = C::kCluster * C::kWarps;
    static constexpr int kFours = C::kDim / 4;
    static_assert(C::kRows == 16 && 16 % C::kCluster == 0 && Strip<C>::kScratchBytes == 0);

    struct Shared {
        union {
            struct {
                KeyTile k[C::kStages], v[C::kStages];
            } stages[C::kWarps];
            struct {
                Sums warps[C::kWarps];
                float padding[8];  // Against bank conflicts.
            } rows[16];
        };
        OperandTile<C, 16> q;
        Sums owned[C::kCluster > 1 ? 16 / C::kCluster : 1][C::kCluster];  // By row / kCluster, and sender.
        ptx::Barrier landed;  // One thread arrives, and the bytes of the owned rows land.
    };

    const DecodeArgs<C>& args;
    Shared& shared;
    const Job job;
    const int rank, warp;

    INLINE void load(KeyTile& tile, const View<const T, 4>& cache, int step) const {
        if (step < job.steps) {
            const int first = job.first_key + step * C::kKeys, keys = job.keys - first,
                      dim = args.problem.dim;
            const T* source = cache.at(job.key_batch, job.key_head, job.key_offset + first);
            if (is_whole<C>(keys, dim)) {
                load_keys<kWarpSize, C, true>(tile, source, cache.stride[2], keys, dim);
            } else {
                load_keys<kWarpSize, C, false>(tile, source, cache.stride[2], keys, dim);
            }
        }
        ptx::commit_copies();
    }

    // Leaves this warp's sums in shared memory.
    INLINE void attend() const {
        const int turn = rank * C::kWarps + warp;
        auto& mine = shared.stages[warp];
#pragma unroll 1
        for (int stage = 0; stage < C::kStages; stage++) {
            load(mine.k[stage], args.k, turn + stage * kTurns);
            if (stage == 0) load_queries<kThreads>(shared.q, args.q, args.problem, job);
            load(mine.v[stage], args.v, turn + stage * kTurns);
        }
        if constexpr (C::kCluster > 1) expect_owned_rows();
        Strip<C> strips[] = {Strip<C>(args.problem, job, 0, nullptr, turn, kTurns)};
        ForwardProducts<C, 1> products;
        ptx::wait_for_copies<2 * C::kStages - 2>();
        __syncthreads();
        products.begin(shared.q, 0);

        const auto wait_for_tile = [] {
            ptx::wait_for_copies<2 * C::kStages - 1>();
            __syncwarp();
        };
#pragma unroll 1
        for (int step = turn, stage = 0; step < job.steps; step += kTurns) {
            const int first_key = job.first_key + step * C::kKeys, next = step + C::kStages * kTurns;
            float s[1][C::kKeys / 2] = {};
            strips[0].scores.start_tile(s[0], first_key);
            wait_for_tile();
            products.scores(s, shared.q, 0, mine.k[stage]);
            __syncwarp();
            load(mine.k[stage], args.k, next);
            Strip<C>::weigh_and_rescale(strips, s, first_key);
            wait_for_tile();
            products.add_values(strips, s, mine.v[stage]);
            __syncwarp();
            load(mine.v[stage], args.v, next);
            if (++stage == C::kStages) stage = 0;
        }
        __syncthreads();  // The sums take the place of every warp's stages.
        put_sums(strips[0]);
        __syncthreads();
    }

    INLINE void expect_owned_rows() const {
        if (threadIdx.x == 0) {
            shared.landed.init(1);
            const int rows = ceil_div(job.rows - rank, C::kCluster);
            shared.landed.arrive_expecting(rows * C::kCluster * (kFours + 1) * sizeof(float[4]));
            ptx::fence_barrier_init();
        }
        __syncwarp();
        ptx::cluster_arrive();
    }

    INLINE void put_sums(const Strip<C>& strip) const {
        UNROLLED_FOR (int r = 0; r < 2; r++) {
            const int row = ptx::lane() / 4 + 8 * r, column = lanes_first_column();
            const float total = strip.softmax.total(r);
            if (row >= job.rows) continue;
            Sums& sums = shared.rows[row].warps[warp];
            if (column == 0) sums.peak = strip.softmax.peak[r], sums.total = total;
            UNROLLED_FOR (int first = 0; first < C::kDim; first += 8)
                store_run<2>(sums.out + first + column, strip.o + first / 2 + 2 * r);
        }
    }

    // Shares out `visit(row, channel)` for every fourth channel of rows first, first + stride and so on.
    template <class Visit>
    INLINE void for_each_four(int first, int stride, Visit visit) const {
#pragma unroll 1
        for (u32 i = threadIdx.x; first + i / kFours * stride < job.rows; i += kThreads)
            visit(first + i / kFours * stride, i % kFours * 4);
    }

    // The addresses are worked out before `join()`, which may have to wait.
    template <class Join>
    INLINE void store(int row, int channel, Join join) const {
        const Problem<C>& problem = args.problem;
        const Query query = problem.query(job, row);
        auto* out = ptx::computed_now(problem.out.at(query.batch, query.head, query.token) +
                                      job.split * C::kDim + channel);
        JoinedSums sums = join();
        const float factor = finish_row(problem, job, query, sums.peak, sums.total, channel == 0);
        UNROLLED_FOR (float& value : sums.out) value *= factor;
        if (channel < problem.dim) store_run<4>(out, sums.out);
    }

    INLINE void join_and_store() const {
        const float rate = args.problem.rate;
        if constexpr (C::kCluster == 1) {
            for_each_four(0, 1, [&](int row, int channel) {
                store(row, channel, [&] { return JoinedSums(shared.rows[row].warps, channel, rate); });
            });
        } else {
            ptx::cluster_wait();  // Every block has started, and has set up its barrier.
            for_each_four(0, 1, [&](u32 row, int channel) {
                const JoinedSums sums(shared.rows[row].warps, channel, rate);
                Sums& target = shared.owned[row / C::kCluster][rank];
                ptx::send(row % C::kCluster, target.out + channel, sums.out, shared.landed);
                if (channel == 0)
                    ptx::send(row % C::kCluster, &target.peak, {sums.peak, sums.total}, shared.landed);
            });
            for_each_four(rank, C::kCluster, [&](u32 row, int channel) {
                store(row, channel, [&] {
                    shared.landed.wait(0);
                    return JoinedSums(shared.owned[row / C::kCluster], channel, rate);
                });
            });
        }
    }

    static INLINE void run(const DecodeArgs<C>& args) {
        int tile = blockIdx.x / C::kCluster;
        const int rest = args.repeats.split_off(tile);
        ptx::wait_for_previous_launch();
        const Decode block = {args, dynamic_shared<Shared, C::kSharedBytes>(),
                              args.problem.template job<true>(tile, rest), int(blockIdx.x % C::kCluster),
                              ptx::warp()};
        if (block.job.rows <= 0) return;
        block.attend();
        block.join_and_store();
    }
};

template <class C>
__global__ void __launch_bounds__(Decode<C>::kThreads, 1) decode(const __grid_constant__ DecodeArgs<C> args) {
    static_assert(C::kCluster == 1);
    Decode<C>::run(args);
}

#if __CUDA_ARCH__ >= 900
template <class C>
__global__ void __launch_bounds__(Decode<C>::kThreads) __cluster_dims__(C::kCluster)
    decode_in_clusters(const __grid_constant__ DecodeArgs<C> args) {
    Decode<C>::run(args);
}
#endif

}  // namespace cuspear::attention
