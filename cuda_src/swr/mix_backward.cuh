// The gradient of mix.cuh. With A = sigmoid(a), B = sigmoid(b), and du and dA from the scan of dy = dz * c:
//
//     dv = dz + du B      db = du v B (1 - B)      dc = dz y      da = dA A (1 - A)
//
// A column belongs to a group, and walks the group's heads to sum their db and dc in registers.
// Options: as in backward.cuh, without Gate; kGrouped, if a group has several heads.
#pragma once
#include "swr/mix.cuh"

namespace cuspear::swr {

template <class C>
struct MixBackwardArgs {
    using T = typename C::T;
    Projections<const T> projected;
    View<const T, 4> dz;
    View<T, 4> dv, db, dc;
    View<typename C::GateGradient, 4> da;  // With a channel for each part.
    Sequences sequences;
    Patches patches;  // Its heads are the groups.
    int heads_per_group, passes;
};

template <class C>
__global__ void __launch_bounds__(C::kColumns* C::kRows, C::kResident)
    mix_backward(const __grid_constant__ MixBackwardArgs<C> args) {
    using Values = TokenMajorTile<typename C::T, C::kChannels>;
    static_assert(C::kColumns % C::kLanes == 0 && C::kColumns * C::kRows % kWarpSize == 0);
    __shared__ Exchange<C> local_sums, local_gradients;
    ptx::wait_for_previous_launch();
    const Cell<C, true> cell(args.patches, args.sequences);
    const Block& block = cell.block;
    const Steps input_steps = block.read.only_if(!cell.is_halo_below);
    const Steps gradient_steps = block.read.only_if(!cell.is_halo_above);
    const int group = cell.head, group_heads = C::kGrouped ? args.heads_per_group : 1;

    Values b, c, db, dc;
    b.load(place(args.projected.b, block, group, cell.channel), input_steps);
    c.load(place(args.projected.c, block, group, cell.channel), gradient_steps);
    TokenMajorTile<float, C::kChannels> db_sum, dc_sum;

    for (int member = 0; member < group_heads; member++) {
        const int head = group * group_heads + member;
        TokenMajorTile<typename C::T, 1> a;
        Values v, gradients;  // dz, then dv.
        a.load(place(args.projected.a, block, head, 0), block.read);
        v.load(place(args.projected.v, block, head, cell.channel), input_steps);
        gradients.load(place(args.dz, block, head, cell.channel), gradient_steps);
        const Gates gates(block.read, [&](int t) { return sigmoid(a(t, 0)); });
        TokenMajorTile<float, C::kChannels> input_gates;
        input_gates.fill([&](int t, int i) { return sigmoid(b(t, i)); });
        const auto u = [&](int t, int i) { return input_gates(t, i) * v(t, i); };
        const auto dy = [&](int t, int i) { return gradients(t, i) * c(t, i); };

        BackwardScan<C::kChannels> scan;
        scan.first_pass(gates, u, dy);
        if (member > 0) __syncthreads();  // The previous head's sums have been read.
        local_sums.publish(scan.w);
        local_gradients.publish(scan.p);
        __syncthreads();

        scan.second_pass(block, args.passes, local_sums.of_row(threadIdx.y - 1),
                         local_gradients.of_row(threadIdx.y + 1), gates, u, dy,
                         [&](int t, int i, float y, float du) {
                             const float gate = input_gates(t, i), dz = gradients(t, i);
                             db_sum.set(t, i, db_sum(t, i) + du * u(t, i) * (1.f - gate));
                             dc_sum.set(t, i, dc_sum(t, i) + dz * y);
                             if constexpr (!C::kGrouped) {  // Rounding at once frees registers.
                                 db.set(t, i, db_sum(t, i));
                                 dc.set(t, i, dc_sum(t, i));
                             }
                             gradients.set(t, i, fmaf(du, gate, dz));
                         });
        gradients.store(place(args.dv, block, head, cell.channel), block.written);

        scan.template sum_da<C::kLanes>();
        TokenMajorTile<typename C::GateGradient, 1> da;
        da.fill([&](int t, int) { return scan.da[t] * gates.a[t] * (1.f - gates.a[t]); });
        const int part = cell.channel / (C::kChannels * C::kLanes);
        da.store(place(args.da, block, head, part), block.written.only_if(threadIdx.x % C::kLanes == 0));
    }

    if constexpr (C::kGrouped) {
        db.fill(db_sum);
        dc.fill(dc_sum);
    }
    db.store(place(args.db, block, group, cell.channel), block.written);
    dc.store(place(args.dc, block, group, cell.channel), block.written);
}

}  // namespace cuspear::swr
