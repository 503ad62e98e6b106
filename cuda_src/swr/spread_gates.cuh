// The sigmoid gates of a block, spread over the kLanes neighbouring lanes that hold one head. Each lane loads
// and activates a few steps for all, and in the end writes the gradients of those steps.
#pragma once
#include "common/activation.cuh"
#include "common/group_sum.cuh"
#include "swr/scan.cuh"
#include "swr/tile.cuh"

namespace cuspear::swr {

template <class T, int kLanes>
struct SpreadGates {
    static constexpr int kOwners = kLanes < kSteps ? kLanes : kSteps, kOwned = kSteps / kOwners;
    T logits[kOwned] = {};
    Steps steps;

    INLINE SpreadGates(Place<const T> from, Steps steps) : steps(steps) {
        UNROLLED_FOR (int i = 0; i < kOwned; i++) {
            if (steps.contains(step(i))) logits[i] = from.origin[step(i) * from.step_stride];
        }
    }

    // By a whole warp.
    INLINE Gates gather(Steps starts) const {
        float owned[kOwned];
        UNROLLED_FOR (int i = 0; i < kOwned; i++) owned[i] = gate(i);
        return Gates(
            Steps::between(0, kSteps),
            [&](int t) { return __shfl_sync(kWholeWarp, owned[t % kOwned], t / kOwned, kLanes); }, starts);
    }

    // By a whole warp. `da` is this lane's part of the gates' gradient, and is used up: in each round a lane
    // keeps half of its steps, and trades the others for its partner's part of those.
    template <class Gradient>
    INLINE void store_gradient(float (&da)[kSteps], Place<Gradient> to, Steps written) const {
        UNROLLED_FOR (int distance = kOwners / 2; distance > 0; distance /= 2) {
            const int half = distance * kOwned;
            const bool keeps_later = threadIdx.x & distance;
            UNROLLED_FOR (int t = 0; t < kSteps / 2; t++) {
                if (t >= half) break;
                const float kept = keeps_later ? da[t + half] : da[t],
                            given = keeps_later ? da[t] : da[t + half];
                da[t] = kept + __shfl_xor_sync(kWholeWarp, given, distance);
            }
        }
        UNROLLED_FOR (int i = 0; i < kOwned; i++) {
            const float total = lane_sum<kLanes / kOwners, kOwners>(da[i]);
            if (written.contains(step(i)) && threadIdx.x % kLanes < kOwners)
                to.origin[step(i) * to.step_stride] = convert<Gradient>(total * gate(i) * (1.f - gate(i)));
        }
    }

  private:
    static INLINE int step(int i) { return threadIdx.x % kOwners * kOwned + i; }
    INLINE float gate(int i) const {
        return steps.contains(step(i)) ? sigmoid(convert<float>(logits[i])) : 1.f;
    }
};

}  // namespace cuspear::swr
