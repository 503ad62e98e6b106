// y = swr(a, u). Each thread loads its whole tile at once and keeps it in registers, so u is read once.
//
// Options: T, Gate; kTimeMajor, kShifted, kBundled, kChannels, kColumns, kRows (see patch.cuh); kResident
// thread blocks per SM.
#pragma once
#include "ptx/grid.cuh"
#include "swr/patch.cuh"
#include "swr/scan.cuh"
#include "swr/tile.cuh"

namespace cuspear::swr {

template <class C>
struct ForwardArgs {
    View<const typename C::Gate, 4> a;  // With one channel.
    View<const typename C::T, 4> u;
    View<typename C::T, 4> y;
    State state;
    Slots<C> sequences;
    Patches patches;
    int passes;
};

template <class C>
__global__ void __launch_bounds__(C::kColumns* C::kRows, C::kResident)
    forward(const __grid_constant__ ForwardArgs<C> args) {
    __shared__ Exchange<C> local_sums;
    ptx::wait_for_previous_launch();
    const Cell<C, false> cell(args.patches, args.sequences);
    const Block& block = cell.block;
    if (cell.is_patch_idle()) return;

    Tile<C, typename C::Gate, 1> a;
    Tile<C, typename C::T, C::kChannels> values;  // u, then y.
    a.load(place(args.a, block, cell.head, 0), block.read);
    values.load(place(args.u, block, cell.head, cell.channel), block.read);
    const Gates gates(block.read, [&](int t) { return a(t, 0); }, cell.starts());
    const auto u = [&](int t, int c) { return values(t, c); };

    ForwardScan<C::kChannels> scan;
    scan.resume(args.state, block, cell.head, cell.channel, args.passes);
    scan.first_pass(gates, u);
    local_sums.publish(scan.w);
    __syncthreads();
    if (!C::kTimeMajor && cell.is_halo()) return;

    scan.second_pass(block, args.passes, local_sums.of_row(threadIdx.y - 1), gates, u,
                     [&](int t, int c, float y) { values.set(t, c, y); });
    cell.store(values, args.y, cell.channel);
    if (!cell.is_halo()) scan.suspend(args.state, block, cell.head, cell.channel);
}

}  // namespace cuspear::swr
