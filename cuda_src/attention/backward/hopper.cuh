// All three gradients in one pass over the key side, with wgmma and TMA. One block on each SM, which draws
// tickets for jobs until none is left.
//
// Warpgroup 0 has two loaders, and an adder for each of the other two warpgroups, the consumers.
//
// Options: T; Score; kDim, the head dim rounded up to 16; kStages; kSharedBytes.
#pragma once
#include "attention/backward/hopper/adder.cuh"
#include "attention/backward/hopper/consumer.cuh"
#include "attention/backward/hopper/loaders.cuh"
#include "ptx/grid.cuh"

namespace cuspear::attention::backward {

constexpr int kHopperThreads = 3 * ptx::kWarpgroupSize, kProducerRegisters = 40, kConsumerRegisters = 232;
static_assert(kProducerRegisters + 2 * kConsumerRegisters <= 65536 / kHopperThreads / 8 * 8 * 3);

template <class C>
__global__ void __launch_bounds__(kHopperThreads, 1) hopper(const __grid_constant__ HopperArgs<C> args) {
    auto& block = dynamic_shared<HopperBlock<C>, C::kSharedBytes>();
    const int warp = ptx::warp();
    if (threadIdx.x == 0) {
        ptx::prefetch(args.q);
        ptx::prefetch(args.k);
        ptx::prefetch(args.v);
        ptx::prefetch(args.dout);
    }
    if (warp == 1) block.init_barriers();
    __syncthreads();
    ptx::wait_for_previous_launch();

    if (warp < 4) {
        ptx::shrink_registers<kProducerRegisters>();
        if (warp == 0) load_keys_and_statistics(args, block);
        if (warp == 1) load_queries(args, block);
        if (warp >= 2) Adder<C>{args, block, warp - 2}.run();
    } else {
        ptx::grow_registers<kConsumerRegisters>();
        Consumer<C>{args, block, warp - 4}.run();
    }
}

}  // namespace cuspear::attention::backward
