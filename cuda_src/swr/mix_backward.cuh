// The gradient of mix.cuh. With A = sigmoid(a), B = sigmoid(b), and du and dA from the scan of dy = dz * c:
//
//     dv = dz + du B      db = du v B (1 - B)      dc = dz y      da = dA A (1 - A)
//
// The halo above needs only b and v, and the one below only c and dz, so the first row of threads serves as
// both. Heads that share b and c go to grouped_backward.cuh.
//
// Options: as in backward.cuh, without Gate.
#pragma once
#include "swr/mix.cuh"
#include "swr/spread_gates.cuh"

namespace cuspear::swr {

template <class C>
struct MixBackwardArgs {
    using T = typename C::T;
    Projections<const T> projected;
    View<const T, 4> dz;
    View<T, 4> dv, db, dc;
    View<typename C::GateGradient, 4> da;  // With a channel for each part.
    Slots<C> sequences;
    Patches patches;  // With grouped heads, it has kMembers heads for each group.
    int heads_per_group, passes;
};

// Each thread's B. In registers it would leave an SM too few warps to keep memory busy, and `volatile` stops
// the compiler from holding it there after all.
template <class C>
struct InputGates {
    volatile float values[kSteps][C::kChannels][C::kRows - 1][C::kColumns];

    // Returns the gate too.
    INLINE float set(int t, int i, float b) {
        const float gate = sigmoid(b);
        values[t][i][threadIdx.y][threadIdx.x] = gate;
        return gate;
    }
    INLINE float operator()(int t, int i) const { return values[t][i][threadIdx.y][threadIdx.x]; }
};

template <class C>
__global__ void __launch_bounds__(C::kColumns*(C::kRows - 1), C::kResident)
    mix_backward(const __grid_constant__ MixBackwardArgs<C> args) {
    using T = typename C::T;
    using Values = TokenMajorTile<T, C::kChannels>;
    static_assert(C::kColumns % C::kLanes == 0 && C::kColumns * (C::kRows - 1) % kWarpSize == 0);
    __shared__ Exchange<C> local_sums, local_gradients;
    __shared__ InputGates<C> input_gates;
    ptx::wait_for_previous_launch();
    const Cell<C, true> cell(args.patches, args.sequences);
    if (cell.is_patch_idle()) return;
    const int gradient_row = cell.is_halo() ? C::kRows - 1 : threadIdx.y;
    const bool warp_has_halo = threadIdx.y * C::kColumns < kWarpSize;
    const auto gradient_cell =
        warp_has_halo ? Cell<C, true>(args.patches, args.sequences, gradient_row) : cell;
    const Block &block = cell.block, &gradient_block = gradient_cell.block;
    // With wide heads, no registers are left to remember the cell and its gates through the scan. A
    // patch's first column is never idle, so its block serves the whole row.
    constexpr bool kIsWide = C::kLanes > 8;
    __shared__ Block blocks[C::kRows];
    __shared__ int across;
    if (kIsWide && threadIdx.x == 0) blocks[threadIdx.y] = block;
    if (kIsWide && threadIdx.x == 0 && threadIdx.y == 0) across = args.patches.corner().x;

    Values b, c, v, gradients;  // The last is dz. db, dc and dv replace v, c and dz.
    b.load(place(args.projected.b, block, cell.head, cell.channel), block.read);
    c.load(place(args.projected.c, gradient_block, cell.head, cell.channel), gradient_block.read);
    v.load(place(args.projected.v, block, cell.head, cell.channel), block.read);
    gradients.load(place(args.dz, gradient_block, cell.head, cell.channel), gradient_block.read);
    const SpreadGates<T, C::kLanes> a(place(args.projected.a, block, cell.head, 0), cell.head_steps.read),
        gradient_a(place(args.projected.a, gradient_block, cell.head, 0), gradient_cell.head_steps.read);
    const auto u = [&](int t, int i) { return input_gates(t, i) * v(t, i); };
    const auto dy = [&](int t, int i) { return gradients(t, i) * c(t, i); };

    BackwardScan<C::kChannels> scan;
    scan.sum_gradients(gradient_a.gather(gradient_cell.starts()), dy);
    const Gates gates = a.gather(cell.starts());
    scan.sum_inputs(gates, [&](int t, int i) { return input_gates.set(t, i, b(t, i)) * v(t, i); });
    local_sums.publish(scan.w);
    local_gradients.publish(scan.p, gradient_row);
    __syncthreads();
    if (C::kColumns >= kWarpSize && cell.is_halo()) return;

    scan.second_pass(block, args.passes, local_sums.of_row(threadIdx.y - 1),
                     local_gradients.of_row(threadIdx.y + 1), gates, u, dy,
                     [&](int t, int i, float y, float du) {
                         const float gate = input_gates(t, i), dz = gradients(t, i);
                         v.set(t, i, du * (gate * v(t, i)) * (1.f - gate));
                         c.set(t, i, dz * y);
                         gradients.set(t, i, fmaf(du, gate, dz));
                     });

    const auto own = kIsWide ? Cell<C, true>(args.patches, blocks[threadIdx.y], threadIdx.y, across) : cell;
    gradients.store(place(args.dv, own.block, own.head, own.channel), own.block.written);
    v.store(place(args.db, own.block, own.head, own.channel), own.block.written);
    c.store(place(args.dc, own.block, own.head, own.channel), own.block.written);
    const int part = own.channel / (C::kChannels * C::kLanes);
    const auto own_a =
        kIsWide ? decltype(a)(place(args.projected.a, own.block, own.head, 0), own.head_steps.read) : a;
    own_a.store_gradient(scan.da, place(args.da, own.block, own.head, part), own.head_steps.written);
}

}  // namespace cuspear::swr
