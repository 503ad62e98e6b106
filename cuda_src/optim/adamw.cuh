// One step of AdamW, in one pass over a batch of tensors. With g the clipped gradient and w the master
// weight:
//
//     m += (1 - beta1) (g - m);    v += (1 - beta2) (g^2 - v)
//     w -= rate (weight_decay w + m' / (sqrt(v') + eps)),    m' and v' being m and v corrected for their bias
//
// The parameter is w, rounded. If it was not that on entry, it has been written since, and w restarts from
// it. Options: those of batch.cuh.
#pragma once
#include "optim/batch.cuh"
#include "ptx/grid.cuh"

namespace cuspear::optim {

template <class C>
struct AdamWArgs {
    Slot<C> slots[C::kSlots];
    View<float, 2> state;  // The rows are w, m and v.
    View<const float, 1> factors;
    float first_weight, second_weight;  // 1 - beta
    float eps;
};

template <class C>
__global__ void __launch_bounds__(C::kThreads) adamw(const __grid_constant__ AdamWArgs<C> args) {
    const Slot<C>& slot = slot_of_block<C>(args.slots);
    const i64 start = i64(slot.first_line) * C::kLine;
    float *masters = args.state.at(0, start), *firsts = args.state.at(1, start),
          *seconds = args.state.at(2, start);
    ptx::wait_for_previous_launch();
    const Factors factors = *reinterpret_cast<const Factors*>(args.factors.data);
    if (factors.is_skipped) return;

    for_each_piece(slot, [&](const Piece& piece) {
        float parameter[kWidth], grad[kWidth], w[kWidth], m[kWidth], v[kWidth];
        piece.load(parameter, slot.parameter.data);
        piece.load(grad, slot.grad.data);
        piece.load(w, masters);
        piece.load(m, firsts);
        piece.load(v, seconds);
        UNROLLED_FOR (int i = 0; i < kWidth; i++) {
            if (convert<float>(convert<typename C::T>(w[i])) != parameter[i]) w[i] = parameter[i];
            const float g = grad[i] * factors.grad_scale;
            m[i] += args.first_weight * (g - m[i]);
            v[i] += args.second_weight * (g * g - v[i]);
            const float root = sqrtf(v[i] * factors.second_correction);
            w[i] -= factors.rate *
                    (slot.weight_decay * w[i] + m[i] * factors.first_correction / (root + args.eps));
        }
        piece.store(slot.parameter.data, w);
        piece.store(masters, w);
        piece.store(firsts, m);
        piece.store(seconds, v);
    });
}

}  // namespace cuspear::optim
