// mix_backward.cuh where several heads share b and c, whose gradients are sums over those heads.
//
// kMembers heads of a group lie side by side in a row of threads, which walks the group in rounds. All that
// outlives a round waits in shared memory: in registers it would leave an SM too few warps.
//
// Options: as in mix_backward.cuh, with kMembers and kSharedBytes.
#pragma once
#include "common/shared_tile.cuh"
#include "swr/mix_backward.cuh"

namespace cuspear::swr {

template <class C>
struct GroupedBackward {
    using T = typename C::T;
    using Cell = swr::Cell<C, true>;
    static constexpr int kChannels = C::kChannels, kMembers = C::kMembers, kLanes = C::kLanes;
    static constexpr int kThreads = C::kColumns * (C::kRows - 1), kGroupColumns = kMembers * kLanes;
    static_assert(C::kColumns % kGroupColumns == 0 && kWarpSize % kGroupColumns == 0 &&
                  kThreads % kWarpSize == 0);

    struct Shared {
        // Each member's part of db, without its factor B (1 - B), and of dc. The row of the halos has none.
        float2 sums[C::kRows - 2][kSteps][kChannels][C::kColumns];
        // B and c. `volatile` stops the compiler from holding them in registers after all.
        volatile float gates[2][kSteps][kChannels][C::kRows - 1][C::kColumns / kMembers];
        Exchange<C> local_sums[2], local_gradients[2];  // In turn, which saves a barrier.
        Block blocks[C::kRows];
        int across;
    };

    const MixBackwardArgs<C>& args;
    Shared& shared;

    static INLINE int member() { return threadIdx.x / kLanes % kMembers; }
    INLINE Cell cell(int row = threadIdx.y) const {
        return {args.patches, shared.blocks[row], row, shared.across};
    }
    static INLINE int gradient_row() { return threadIdx.y == 0 ? C::kRows - 1 : threadIdx.y; }
    INLINE int head(const Cell& cell, int round) const {
        return cell.head / kMembers * args.heads_per_group + round * kMembers + member();
    }
    INLINE volatile float& gate(int which, int t, int i) const {
        return shared
            .gates[which][t][i][threadIdx.y][threadIdx.x / kGroupColumns * kLanes + threadIdx.x % kLanes];
    }
    INLINE volatile float& input_gate(int t, int i) const { return gate(0, t, i); }
    INLINE volatile float& c(int t, int i) const { return gate(1, t, i); }
    INLINE float2& sum(int t, int i, int column = threadIdx.x) const {
        return shared.sums[threadIdx.y - 1][t][i][column];
    }

    INLINE void find_blocks() const {
        const int thread = threadIdx.y * C::kColumns + threadIdx.x;
        if (thread == 0) shared.across = args.patches.corner().x;
        for (int row = thread; row - lane_of_patch() < C::kRows; row += kThreads) {
            const Block block = args.sequences.block_at(Cell::slot(args.patches, row));
            if (row < C::kRows) shared.blocks[row] = block;
        }
        __syncthreads();
    }

    // The group's threads share the steps.
    INLINE void prefetch(int round) const {
        if (round * kMembers >= args.heads_per_group) return;
        const auto prefetch_steps = [&](const View<const T, 4>& view, const Cell& cell) {
            const auto from = place(view, cell.block, head(cell, round) - member(),
                                    cell.channel - threadIdx.x % kLanes * kChannels);
            UNROLLED_FOR (int first = 0; first < kSteps; first += kGroupColumns) {
                const int t = first + threadIdx.x % kGroupColumns;
                if (cell.block.read.contains(t)) ptx::prefetch_to_l2(from.origin + t * from.step_stride);
            }
        };
        prefetch_steps(args.projected.v, cell());
        prefetch_steps(args.dz, cell(gradient_row()));
    }

    // Each member loads some of the steps of b and c.
    INLINE void start() const {
        constexpr int kOwned = kSteps / kMembers;
        const auto load = [&](Pack<T, kChannels>(&rows)[kOwned], const View<const T, 4>& view,
                              const Cell& cell) {
            const auto from = place(view, cell.block, cell.head / kMembers, cell.channel);
            UNROLLED_FOR (int k = 0; k < kOwned; k++) {
                const int t = k * kMembers + member();
                if (cell.block.read.contains(t))
                    rows[k] = Pack<T, kChannels>::load(from.origin + t * from.step_stride);
            }
        };
        Pack<T, kChannels> b_rows[kOwned] = {}, c_rows[kOwned] = {};
        load(b_rows, args.projected.b, cell());
        load(c_rows, args.projected.c, cell(gradient_row()));
        prefetch(0);
        UNROLLED_FOR (int i = 0; i < kChannels; i++) {
            UNROLLED_FOR (int t = 0; t < kSteps; t++) {
                if (threadIdx.y > 0) sum(t, i) = {};
            }
        }
        UNROLLED_FOR (int i = 0; i < kChannels; i++) {
            UNROLLED_FOR (int k = 0; k < kOwned; k++) {
                input_gate(k * kMembers + member(), i) = sigmoid(b_rows[k][i]);
                c(k * kMembers + member(), i) = c_rows[k][i];
            }
        }
        __syncwarp();
    }

    INLINE void take_round(int round) const {
        const Cell own = cell(), gradient_cell = cell(gradient_row());
        const Block &block = own.block, &gradient_block = gradient_cell.block;
        const int own_head = head(own, round);
        TokenMajorTile<T, kChannels> v, gradients;  // dz, then dv.
        v.load(place(args.projected.v, block, own_head, own.channel), block.read);
        gradients.load(place(args.dz, gradient_block, own_head, own.channel), gradient_block.read);
        const SpreadGates<T, kLanes> a(place(args.projected.a, block, own_head, 0), own.head_steps.read),
            gradient_a(place(args.projected.a, gradient_block, own_head, 0), gradient_cell.head_steps.read);
        prefetch(round + 1);
        const auto u = [&](int t, int i) { return input_gate(t, i) * v(t, i); };
        const auto dy = [&](int t, int i) { return gradients(t, i) * c(t, i); };

        BackwardScan<kChannels> scan;
        scan.sum_gradients(gradient_a.gather(gradient_cell.starts()), dy);
        const Gates gates = a.gather(own.starts());
        scan.sum_inputs(gates, u);
        Exchange<C>&local_sums = shared.local_sums[round % 2],
        &local_gradients = shared.local_gradients[round % 2];
        local_sums.publish(scan.w);
        local_gradients.publish(scan.p, gradient_row());
        __syncthreads();
        if (C::kColumns >= kWarpSize && own.is_halo()) return;

        scan.second_pass(block, args.passes, local_sums.of_row(threadIdx.y - 1),
                         local_gradients.of_row(threadIdx.y + 1), gates, u, dy,
                         [&](int t, int i, float y, float du) {
                             const float dz = gradients(t, i);
                             if (C::kColumns >= kWarpSize || !own.is_halo())
                                 sum(t, i) = {fmaf(du, v(t, i), sum(t, i).x), fmaf(dz, y, sum(t, i).y)};
                             gradients.set(t, i, fmaf(du, input_gate(t, i), dz));
                         });

        const Cell again = cell();  // No registers were left to remember it through the scan.
        const int part = again.channel / (kChannels * kLanes);
        gradients.store(place(args.dv, again.block, head(again, round), again.channel), again.block.written);
        a.store_gradient(scan.da, place(args.da, again.block, head(again, round), part),
                         again.head_steps.written);
    }

    // Each member adds up some of the steps of db and dc.
    INLINE void finish() const {
        __syncwarp();
        const Cell own = cell();
        const auto db_at = place(args.db, own.block, own.head / kMembers, own.channel),
                   dc_at = place(args.dc, own.block, own.head / kMembers, own.channel);
        UNROLLED_FOR (int first = 0; first < kSteps; first += kMembers) {
            const int t = first + member();
            if (!own.block.written.contains(t)) continue;
            float db[kChannels] = {}, dc[kChannels] = {};
            UNROLLED_FOR (int i = 0; i < kChannels; i++) {
                UNROLLED_FOR (int other = 0; other < kMembers; other++) {
                    const float2 part = sum(t, i, threadIdx.x + (other - member()) * kLanes);
                    db[i] += part.x, dc[i] += part.y;
                }
                const float gate = input_gate(t, i);
                db[i] *= gate * (1.f - gate);
            }
            store_run<kChannels>(db_at.origin + t * db_at.step_stride, db);
            store_run<kChannels>(dc_at.origin + t * dc_at.step_stride, dc);
        }
    }
};

template <class C>
__global__ void __launch_bounds__(GroupedBackward<C>::kThreads, C::kResident)
    grouped_backward(const __grid_constant__ MixBackwardArgs<C> args) {
    using Grouped = GroupedBackward<C>;
    const Grouped grouped = {args, dynamic_shared<typename Grouped::Shared, C::kSharedBytes>()};
    ptx::wait_for_previous_launch();
    grouped.find_blocks();
    if (grouped.cell().is_patch_idle()) return;
    grouped.start();
#pragma unroll 1
    for (int round = 0; round * C::kMembers < args.heads_per_group; round++) grouped.take_round(round);
    grouped.finish();
}

}  // namespace cuspear::swr
