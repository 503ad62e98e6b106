// forward.cuh through shared memory, with the same bits, for data that leave its threads idle or its accesses
// narrow: short sequences, and heads of an odd width. A thread sums the block before its own again.
//
// Options: see box_blocks.cuh.
#pragma once
#include "ptx/grid.cuh"
#include "ptx/warp.cuh"
#include "swr/box_blocks.cuh"
#include "swr/scan.cuh"

namespace cuspear::swr {

template <class C>
struct BoxForwardArgs {
    Staging<const typename C::Gate> a;  // With the same value for each part.
    Staging<const typename C::T> u;
    Staging<typename C::T> y;
    Boxes boxes;
    Listing listing;
    State state;
    int passes;
};

template <class C>
__global__ void __launch_bounds__(C::kThreads, C::kResident)
    box_forward(const __grid_constant__ BoxForwardArgs<C> args) {
    constexpr int kChannels = C::kChannels, kWarps = C::kThreads / kWarpSize;
    __shared__ BlockList<C> list;
    const Box<C::kTimeMajor> box(args.boxes);
    const Staged staged_a(args.a, box.of_gates());
    const Staged staged_u(args.u, box);
    const Staged staged_y(args.y, box);
    const Tokens needed = box.tokens(args.boxes, kSteps, 0);
    const int warp = ptx::warp();
    ptx::wait_for_previous_launch();
    if (warp == 0) list.fill(args.listing, box);
    if (warp == 1) staged_a.template load<1>(needed, 1);
    if (warp >= 2) staged_u.template load<kWarps - 2>(needed, 2);
    __syncthreads();

    list.for_each_share(args.listing, box, [&](const Share<C>& share) {
        const BoxGates<typename C::Gate> a(staged_a, share);
        const BoxTile<C> u(staged_u, share), results(staged_y, share);
        const auto for_channels = [&](auto visit) {
            UNROLLED_FOR (int i = 0; i < kChannels; i++) {
                if (share.has_channel(i)) visit(i);
            }
        };
        if (share.length == 0) return;
        if (share.is_tail) [[unlikely]] {
#pragma unroll 1
            for (int t = 0; t < share.length; t++) for_channels([&](int i) { results.set(t, i, 0.f); });
            return;
        }
        const auto sum = [&](float (&w)[kChannels], int t) {
            UNROLLED_FOR (int i = 0; i < kChannels; i++) w[i] = fmaf(a(t), w[i], u(t, i));
        };
        const auto in_state = [&](const auto& sums, int which, int i) {
            const int head = box.first.head + share.head;
            return sums.at(share.sequence, which, head, box.first.channel + share.channel(i));
        };

        float y[kChannels] = {}, w[kChannels] = {};  // y starts as the previous block's w.
        const bool opens = share.before == 0;
        if (args.state.before && share.before < kSteps) [[unlikely]] {
            const bool is_inside_block = opens && *args.listing.position.at(share.sequence) & (kSteps - 1);
            for_channels([&](int i) {
                const float old_w = *in_state(args.state.before, 1, i);
                y[i] = is_inside_block ? *in_state(args.state.before, 0, i) : args.passes == 2 ? old_w : 0.f;
                w[i] = is_inside_block ? old_w : 0.f;
            });
        }
        if (args.passes == 2) for_steps(-share.before, share.before, [&](int t) { sum(y, t); });

        // Loads cannot pass stores, so they go first, for a few steps at a time.
        const auto take_steps = [&]<int kAtOnce>(int first) {
            float outputs[kAtOnce][kChannels];
            UNROLLED_FOR (int t = 0; t < kAtOnce; t++) {
                sum(y, first + t);
                UNROLLED_FOR (int i = 0; i < kChannels; i++) outputs[t][i] = y[i];
            }
            UNROLLED_FOR (int t = 0; t < kAtOnce; t++)
                for_channels([&](int i) { results.set(first + t, i, outputs[t][i]); });
        };
        int t = 0;
#pragma unroll 1
        for (; t + 4 <= share.length; t += 4) take_steps.template operator()<4>(t);
#pragma unroll 1
        for (; t < share.length; t++) take_steps.template operator()<1>(t);

        if (args.state.before && share.after == 0) [[unlikely]] {
#pragma unroll 1
            for (t = 0; t < share.length; t++) sum(w, t);
            for_channels([&](int i) {
                *in_state(args.state.after, 0, i) = y[i];
                *in_state(args.state.after, 1, i) = w[i];
            });
        }
    });
    __syncthreads();
    staged_y.template store<kWarps>(list.tokens, 0);
}

}  // namespace cuspear::swr
