// z = mix(x weight' + bias) in one kernel, so that the projection never goes to memory. Needs sm_90a.
//
// A tile is 8 slots of tokens by the v, b, c and a of 64 channels, which separate TMA boxes gather from the
// packed weight. Unless tiles start with sequences, a tile's first slot is a halo, as in patch.cuh.
// Warpgroup 0 loads; 1 and 2 multiply, and leave the rounded projection in shared memory; 3 mixes it while
// they go on to the next tile. The two blocks of a cluster take different tokens and share the weight's
// loads.
//
// Options: T, Bias, kHeadDim, kSharedBytes.
#pragma once
#include "common/divisor.cuh"
#include "gemm/hopper_mainloop.cuh"
#include "ptx/tma.cuh"
#include "swr/mix.cuh"

namespace cuspear::swr {

template <class C>
struct ProjectAndMixArgs {
    TensorMap x, weight, gate_weight;  // The last two differ only in their boxes.
    View<const typename C::Bias, 1> bias;
    View<typename C::T, 4> z;
    State state;
    Sequences sequences;
    struct {
        int v, b, c, a;
    } first_row;  // In the weight.
    Divisor across, heads_per_group;
    int heads, steps, jobs, has_halo, passes;
};

template <class C>
struct ProjectAndMix {
    using T = typename C::T;
    static constexpr int kSlots = 8, kWidth = 64, kGates = 8, kHeads = kWidth / C::kHeadDim, kCluster = 2;
    static_assert(kHeads <= kGates);

    struct Product {
        using T = typename C::T;
        static constexpr int kTileM = kSlots * kSteps, kTileN = 3 * kWidth + kGates;
        static constexpr bool kTransposedA = false, kTransposedB = false;
    };
    struct Mixing {
        static constexpr int kChannels = 4, kRows = kSlots, kColumns = kWidth / kChannels;
    };
    using Stage = gemm::Stage<Product>;
    using Ring = cuspear::Ring<4, kCluster>;
    using BiasRing = ThreadRing<2>;
    using Handover = ThreadRing<1>;  // Of `projected`, from the multipliers to the mixers.

    struct Shared {
        Stage stages[4];
        T projected[Product::kTileM][Product::kTileN];  // Rows of 25 x 16 bytes spread over the banks.
        Exchange<Mixing>
            local_sums[2];  // In turn, so that a fast warp overwrites none that a slow one needs.
        alignas(8) float biases[2][Product::kTileN];
        Ring ring;
        BiasRing bias_ring;
        Handover handover;
    };

    static constexpr int kSumsPublished = 1;  // A named barrier of the mixers.

    struct Job {
        int first_slot, first_head, first_group;
    };

    const ProjectAndMixArgs<C>& args;
    Shared& shared;

    static INLINE int rank() { return blockIdx.x % kCluster; }

    // Blocks that run together read the same tokens.
    template <class Visit>
    INLINE void for_each_job(Visit visit) const {
        for (int index = blockIdx.x / kCluster; index < args.jobs; index += gridDim.x / kCluster) {
            int down = index;
            const int head = args.across.split_off(down) * kHeads;
            const int slot = (down * kCluster + rank()) * (kSlots - args.has_halo) - args.has_halo;
            visit(Job{slot, head, args.heads_per_group.quotient(head)});
        }
    }

    // The row of the weight where part 0 to 3 of the tile (v, b, c, a) starts.
    INLINE int weight_row(const Job& job, int part) const {
        const int shared_offset = job.first_group * C::kHeadDim;
        return part == 0   ? args.first_row.v + job.first_head * C::kHeadDim
               : part == 1 ? args.first_row.b + shared_offset
               : part == 2 ? args.first_row.c + shared_offset
                           : args.first_row.a + job.first_head;
    }

    INLINE void load_weights() const {
        typename Ring::Cursor at;
        for_each_job([&](const Job& job) {
#pragma unroll 1
            for (int step = 0; step < args.steps; step++, at.next()) {
                ptx::Barrier& landed = shared.ring.acquire(at, sizeof(Stage));
                const auto& tile = shared.stages[at.stage].b;
                const int k = step * Stage::kK, share = rank() * (kWidth / kCluster);
                UNROLLED_FOR (int part = 0; part < 3; part++) {
                    const ptx::Corner corner = {0, 0, weight_row(job, part) + share, k};
                    ptx::tma_load<kCluster>(tile.box(0, part * kWidth + share), args.weight, corner, landed);
                }
                ptx::tma_load(tile.box(0, 3 * kWidth), args.gate_weight, {0, 0, weight_row(job, 3), k},
                              landed);
            }
        });
    }

    // By a whole warp: a lane finds and loads each slot. `load_weights` announces these bytes too.
    INLINE void load_tokens() const {
        typename Ring::Cursor at;
        const int lane = ptx::lane();
        for_each_job([&](const Job& job) {
            // A loader has too few registers for the search by a warp.
            const Block block = args.sequences.template block_at<false>(job.first_slot + lane % kSlots);
#pragma unroll 1
            for (int step = 0; step < args.steps; step++, at.next()) {
                shared.ring.wait_until_empty(at);
                if (lane < kSlots) {
                    ptx::tma_load(shared.stages[at.stage].a.box(0, lane * kSteps), args.x,
                                  {0, block.batch, block.token, step * Stage::kK},
                                  shared.ring.full[at.stage]);
                }
                __syncwarp();
            }
        });
    }

    // By a whole warp, a tile ahead, so that the multipliers find the bias ready as floats.
    INLINE void load_biases() const {
        typename BiasRing::Cursor at;
        const int last_row = args.first_row.a + args.heads - 1;
        for_each_job([&](const Job& job) {
            shared.bias_ring.wait_until_empty(at);
            for (int column = ptx::lane(); column < Product::kTileN; column += kWarpSize) {
                const int row = min(weight_row(job, column / kWidth) + column % kWidth, last_row);
                shared.biases[at.stage][column] = convert<float>(*args.bias.at(row));
            }
            shared.bias_ring.publish(at);
            at.next();
        });
    }

    // `warp` is 0 to 7, and multiplies the slot of that number.
    INLINE void multiply(int warp) const {
        typename Ring::Cursor at;
        typename BiasRing::Cursor bias_at;
        typename Handover::Cursor handed;
        const int lane = ptx::lane();
        for_each_job([&](const Job&) {
            struct {
                float d[Product::kTileN / 2];
            } strip[1];
            float (&d)[Product::kTileN / 2] = strip[0].d;
            shared.bias_ring.wait_until_full(bias_at);
            UNROLLED_FOR (int i = 0; i < Product::kTileN / 2; i += 2) {
                load_run<2>(d + i, &shared.biases[bias_at.stage][i / 4 * 8 + lane % 4 * 2]);
            }
            gemm::multiply_stages(strip, true, shared.stages, shared.ring, at, warp / 4 * 64, args.steps,
                                  [] {});
            shared.bias_ring.release(bias_at.stage);
            bias_at.next();

            shared.handover.wait_until_empty(handed);
            T(*rows)[Product::kTileN] = shared.projected + warp * kSteps;
            UNROLLED_FOR (int column = 0; column < 3 * kWidth; column += 16) {
                u32 words[4];
                ptx::round_fragment<T>(words, d + column / 2);
                ptx::store_matrices(ptx::shared_address(&rows[lane % 16][column + lane / 16 * 8]), words);
            }
            UNROLLED_FOR (int half = 0; half < 2; half++) {
                store_run<2>(&rows[lane / 4 + 8 * half][3 * kWidth + lane % 4 * 2],
                             d + 3 * kWidth / 2 + 2 * half);
            }
            shared.handover.publish(handed);
            handed.next();
        });
    }

    INLINE void mix() const {
        constexpr int kChannels = Mixing::kChannels;
        typename Handover::Cursor handed;
        const int row = threadIdx.x % ptx::kWarpgroupSize / Mixing::kColumns,
                  column = threadIdx.x % Mixing::kColumns;
        const int head_in_tile = column * kChannels / C::kHeadDim, channel = column * kChannels % C::kHeadDim;
        for_each_job([&](const Job& job) {
            const int head = job.first_head + head_in_tile;
            const int shared_column =
                (args.heads_per_group.quotient(head) - job.first_group) * C::kHeadDim + channel;
            Block block = args.sequences.block_at(job.first_slot + row);
            block.read = block.read.only_if(head < args.heads);
            block.written = block.written.only_if(head < args.heads && row >= args.has_halo);

            Mixer<T, kChannels> mixer;
            shared.handover.wait_until_full(handed);
            UNROLLED_FOR (int t = 0; t < kSteps; t++) {
                const T* projected = shared.projected[row * kSteps + t];
                const auto load = [&]<int N>(Pack<T, N>& pack, int at) {
                    pack = Pack<T, N>::load(projected + at);
                    UNROLLED_FOR (u32& word : pack.words) word = block.read.contains(t) ? word : 0;
                };
                load(mixer.v.rows[t], column * kChannels);
                load(mixer.b.rows[t], kWidth + shared_column);
                load(mixer.c.rows[t], 2 * kWidth + shared_column);
                load(mixer.a.rows[t], 3 * kWidth + head_in_tile);
            }
            shared.handover.release(handed.stage);
            handed.next();

            Exchange<Mixing>& local_sums = shared.local_sums[handed.parity];
            mixer.run(args.z, args.state, block, head, channel, args.passes, [&](const auto& w) {
                local_sums.publish(w, row, column);
                ptx::named_sync(kSumsPublished, ptx::kWarpgroupSize);
                return local_sums.of_row(row - 1, column);
            });
            __syncwarp();
        });
    }
};

template <class C>
__global__ void __launch_bounds__(4 * ptx::kWarpgroupSize, 1)
    __cluster_dims__(ProjectAndMix<C>::kCluster, 1, 1)
        project_and_mix(const __grid_constant__ ProjectAndMixArgs<C> args) {
    using Fused = ProjectAndMix<C>;
    // The multipliers keep the registers that they start with.
    constexpr int kLoaderRegisters = 32, kMultiplierRegisters = 128, kMixerRegisters = 224;
    static_assert(kLoaderRegisters + 2 * kMultiplierRegisters + kMixerRegisters <= 4 * 128);
    const Fused fused = {args, dynamic_shared<typename Fused::Shared, C::kSharedBytes>()};
    const int warp = ptx::warp();
    if (warp == 0) {
        fused.shared.ring.init(8);
        fused.shared.bias_ring.init(8);
        fused.shared.handover.init(4, 8);
    }
    ptx::cluster_sync<Fused::kCluster>();
    ptx::wait_for_previous_launch();

    if (warp < 4) {
        ptx::shrink_registers<kLoaderRegisters>();
        if (warp == 0 && ptx::elect_one()) fused.load_weights();
        if (warp == 1) fused.load_tokens();
        if (warp == 2) fused.load_biases();
    } else if (warp < 12) {
        fused.multiply(warp - 4);
    } else {
        ptx::grow_registers<kMixerRegisters>();
        fused.mix();
    }
    ptx::cluster_sync<Fused::kCluster>();
}

}  // namespace cuspear::swr
