// A consumer warpgroup's loop along K.
#pragma once
#include "common/ring.cuh"
#include "gemm/stage.cuh"
#include "ptx/wgmma.cuh"

namespace cuspear::gemm {

struct NoHook {
    INLINE void operator()(int) const {}
};

// Adds `steps` stages to the accumulators `.d` of each strip, which are 64 rows apart from `first_row` on.
// Unless `has_start`, their contents are ignored. Calls `before_step` with the number of each step, and
// `issued` once the last product is under way.
template <class C, class Strip, int kStrips, class Ring, class Issued, class BeforeStep = NoHook>
INLINE void multiply_stages(Strip (&strips)[kStrips], bool has_start, const Stage<C>* stages, Ring& ring,
                            typename Ring::Cursor& at, int first_row, int steps, Issued issued,
                            BeforeStep before_step = {}) {
    u32 previous = 0;
    const auto run_step = [&](int step, bool accumulate) {
        const Stage<C>& stage = stages[at.stage];
        before_step(step);
        ring.wait_until_full(at);
        UNROLLED_FOR (auto& strip : strips) ptx::pin(strip.d);
        ptx::wgmma_fence();
        UNROLLED_FOR (int slice = 0; slice < Stage<C>::kSlices; slice++) {
            UNROLLED_FOR (int i = 0; i < kStrips; i++) {
                ptx::Wgmma<C::kTileN>::template from_shared<typename C::T, C::kTransposedA, C::kTransposedB>(
                    strips[i].d, stage.a.template descriptor<C::kTransposedA>(first_row + 64 * i, slice),
                    stage.b.template descriptor<C::kTransposedB>(0, slice), accumulate || slice > 0);
            }
        }
        ptx::wgmma_commit();
        // This step's products stay in flight, so the tensor cores never wait for the next.
        ptx::wgmma_wait<1>();
        if (step > 0) ring.release(previous);
        previous = at.stage;
        at.next();
    };
    // Outside the loop, so that the compiler sees that the accumulators are free from one tile to the next.
    if (!has_start) run_step(0, false);
#pragma unroll 1
    for (int step = has_start ? 0 : 1; step < steps; step++) run_step(step, true);
    issued();
    ptx::wgmma_wait<0>();
    UNROLLED_FOR (auto& strip : strips) ptx::pin(strip.d);
    ring.release(previous);
}

}  // namespace cuspear::gemm
