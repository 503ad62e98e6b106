// da and du from a, u and dy. The forward sums are recomputed in registers, so nothing else is saved.
//
// kLanes neighbouring columns sum their da. A head wider than that leaves one part for each such group.
// Options: as in forward.cuh, with kLanes and GateGradient, the type of those parts.
#pragma once
#include "ptx/grid.cuh"
#include "swr/patch.cuh"
#include "swr/scan.cuh"
#include "swr/tile.cuh"

namespace cuspear::swr {

template <class C>
struct BackwardArgs {
    View<const typename C::Gate, 4> a;  // With one channel.
    View<const typename C::T, 4> u, dy;
    View<typename C::GateGradient, 4> da;  // With a channel for each part.
    View<typename C::T, 4> du;
    Slots<C> sequences;
    Patches patches;
    int passes;
};

template <class C>
__global__ void __launch_bounds__(C::kColumns* C::kRows, C::kResident)
    backward(const __grid_constant__ BackwardArgs<C> args) {
    static_assert(C::kColumns % C::kLanes == 0 && C::kColumns * C::kRows % kWarpSize == 0);
    __shared__ Exchange<C> local_sums, local_gradients;
    ptx::wait_for_previous_launch();
    const Cell<C, true> cell(args.patches, args.sequences);
    const Block& block = cell.block;
    if (cell.is_patch_idle()) return;

    Tile<C, typename C::Gate, 1> a;
    Tile<C, typename C::T, C::kChannels> inputs, gradients;  // u; dy, then du.
    a.load(place(args.a, block, cell.head, 0), block.read);
    inputs.load(place(args.u, block, cell.head, cell.channel), block.read.only_if(!cell.is_halo_below));
    gradients.load(place(args.dy, block, cell.head, cell.channel), block.read.only_if(!cell.is_halo_above));
    const Gates gates(block.read, [&](int t) { return a(t, 0); }, cell.starts());
    const auto u = [&](int t, int c) { return inputs(t, c); };
    const auto dy = [&](int t, int c) { return gradients(t, c); };

    BackwardScan<C::kChannels> scan;
    scan.sum_inputs(gates, u);
    scan.sum_gradients(gates, dy);
    local_sums.publish(scan.w);
    local_gradients.publish(scan.p);
    __syncthreads();

    scan.second_pass(block, args.passes, local_sums.of_row(threadIdx.y - 1),
                     local_gradients.of_row(threadIdx.y + 1), gates, u, dy,
                     [&](int t, int c, float, float du) { gradients.set(t, c, du); });
    cell.store(gradients, args.du, cell.channel);

    scan.template sum_da<C::kLanes>();
    Tile<C, typename C::GateGradient, 1> da;
    UNROLLED_FOR (int t = 0; t < kSteps; t++) da.set(t, 0, scan.da[t]);
    const int part = cell.channel / (C::kChannels * C::kLanes);
    cell.store(da, args.da, part, threadIdx.x % C::kLanes == 0);
}

}  // namespace cuspear::swr
