// sums[block] = the sum of the squares of one chunk of a gradient.
//
// Options: those of batch.cuh.
#pragma once
#include "common/group_sum.cuh"
#include "optim/batch.cuh"
#include "ptx/grid.cuh"

namespace cuspear::optim {

template <class C>
struct SquaresArgs {
    Slot<C> slots[C::kSlots];
    View<float, 1> sums;
};

template <class C>
__global__ void __launch_bounds__(C::kThreads) squares(const __grid_constant__ SquaresArgs<C> args) {
    const Slot<C>& slot = slot_of_block<C>(args.slots);
    ptx::wait_for_previous_launch();
    float sum = 0.f;
    for_each_piece(slot, [&](const Piece& piece) {
        float grads[kWidth];
        piece.load(grads, slot.grad.data);
        UNROLLED_FOR (int i = 0; i < kWidth; i++) sum = fmaf(grads[i], grads[i], sum);
    });
    sum = group_sum<C::kThreads>(sum);
    if (threadIdx.x == 0) *args.sums.at(blockIdx.x) = sum;
}

}  // namespace cuspear::optim
