// backward.cuh through shared memory, as in box_forward.cuh. A thread sums both neighbours of its block
// again. With the same kChannels and kLanes, and without kInterleaved, the bits are the same.
//
// Options: see box_blocks.cuh; GateGradient, the type of da's parts.
#pragma once
#include "ptx/grid.cuh"
#include "ptx/warp.cuh"
#include "swr/box_blocks.cuh"
#include "swr/scan.cuh"

namespace cuspear::swr {

template <class C>
struct BoxBackwardArgs {
    Staging<const typename C::Gate> a;  // With the same value for each part.
    Staging<const typename C::T> u, dy;
    Staging<typename C::GateGradient> da;
    Staging<typename C::T> du;
    Boxes boxes;
    Listing listing;
    int passes;
};

// values[index], for registers, which have no run-time index.
template <int N>
INLINE float pick(const float (&values)[N], int index) {
    float picked = values[0];
    UNROLLED_FOR (int i = 1; i < N; i++) picked = i == index ? values[i] : picked;
    return picked;
}

template <class C>
__global__ void __launch_bounds__(C::kThreads, C::kResident)
    box_backward(const __grid_constant__ BoxBackwardArgs<C> args) {
    constexpr int kChannels = C::kChannels, kWarps = C::kThreads / kWarpSize, kEach = kWarps / 2 - 1;
    __shared__ BlockList<C> list;
    const Box<C::kTimeMajor> box(args.boxes);
    const Staged staged_a(args.a, box.of_gates());
    const Staged staged_da(args.da, box.of_gates());
    const Staged staged_u(args.u, box), staged_dy(args.dy, box);
    const Staged staged_du(args.du, box);
    const int warp = ptx::warp();
    ptx::wait_for_previous_launch();
    if (warp == 0) {
        list.fill(args.listing, box);
    } else if (warp == 1) {
        staged_a.template load<1>(box.tokens(args.boxes, kSteps, kSteps), 1);
    } else if (warp < 2 + kEach) {
        staged_u.template load<kEach>(box.tokens(args.boxes, kSteps, 0), 2);
    } else {
        staged_dy.template load<kEach>(box.tokens(args.boxes, 0, kSteps), 2 + kEach);
    }
    __syncthreads();

    list.for_each_share(args.listing, box, [&](const Share<C>& share) {
        const BoxGates<typename C::Gate> a(staged_a, share);
        const BoxGates<typename C::GateGradient> da(staged_da, share);
        const BoxTile<C> u(staged_u, share), dy(staged_dy, share), du(staged_du, share);
        const int length = share.is_tail ? 0 : share.length;

        float previous_w[kChannels] = {}, next_p[kChannels] = {};
        if (args.passes == 2 && length) {
            if (share.before) {
                for_steps(-kSteps, kSteps, [&](int t) {
                    UNROLLED_FOR (int i = 0; i < kChannels; i++)
                        previous_w[i] = fmaf(a(t), previous_w[i], u(t, i));
                });
            }
            float later_gate = 0.f;
            for_steps<true>(kSteps, share.after, [&](int t) {
                UNROLLED_FOR (int i = 0; i < kChannels; i++)
                    next_p[i] = fmaf(later_gate, next_p[i], dy(t, i));
                later_gate = a(t);
            });
            UNROLLED_FOR (int i = 0; i < kChannels; i++) next_p[i] = __fmul_rn(next_p[i], later_gate);
        }

        // No block of the warp has more than kLength steps; with kWhole, none has fewer.
        const auto take_steps = [&]<int kLength, bool kWhole>() {
            const auto has = [&](int t) { return t < kLength && (kWhole || t < length); };
            const Gates gates(Steps::between(0, kSteps), [&](int t) { return has(t) ? a(t) : 1.f; });
            const auto input = [&](int t, int i) { return has(t) ? u(t, i) : 0.f; };
            const auto gradient = [&](int t, int i) { return has(t) ? dy(t, i) : 0.f; };
            const auto q = [&](int i) { return kLength == kSteps ? pick(next_p, i) : 0.f; };
            // Longer blocks have registers for only one or two channels at a time.
            constexpr int kAtOnce = kLength <= 4 && !C::kInterleaved ? kChannels
                                    : kChannels % 2 || (kLength == kSteps && !kWhole && !C::kTimeMajor) ? 1
                                                                                                        : 2;
            BackwardScan<kChannels> scan;
#pragma unroll kAtOnce
            for (int i = 0; i < kChannels; i++) {
                if (share.has_channel(i)) scan.start_da(i, q(i), gates, input);
            }
            scan.weigh_da(gates);
#pragma unroll kAtOnce
            for (int i = 0; i < kChannels; i++) {
                if (!share.has_channel(i)) break;
                float results[kSteps];  // They wait, since loads cannot pass stores.
                scan.walk_back(i, pick(previous_w, i), q(i), gates, input, gradient,
                               [&](int t, int, float, float result) { results[t] = result; });
                UNROLLED_FOR (int t = 0; t < kLength; t++) {
                    if (kWhole || t < share.length) du.set(t, i, results[t]);
                }
            }
            scan.template sum_da<C::kLanes, kLength>();
            if (share.lane > 0) return;
            UNROLLED_FOR (int t = 0; t < kLength; t++) {
                if (kWhole || t < share.length) da.set(t, scan.da[t]);
            }
        };
        const int longest = __reduce_max_sync(kWholeWarp, share.length);
        if (__all_sync(kWholeWarp, length == kSteps)) {
            take_steps.template operator()<kSteps, true>();
        } else if (longest > 8) {
            take_steps.template operator()<kSteps, false>();
        } else if (longest > 4) {
            take_steps.template operator()<8, false>();
        } else if (longest > 2) {
            take_steps.template operator()<4, false>();
        } else {
            take_steps.template operator()<2, false>();
        }
    });
    __syncthreads();
    if (warp == 0) {
        staged_da.template store<1>(list.tokens, 0);
    } else {
        staged_du.template store<kWarps - 1>(list.tokens, 1);
    }
}

}  // namespace cuspear::swr
