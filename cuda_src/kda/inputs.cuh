// What every kernel of the delta rule reads, but the values. See kernels/kda/inputs.py.
//
// Options: the types T, Gate and Beta; kChannelGates; and those of activations.cuh.
#pragma once
#include "common/divisor.cuh"
#include "kda/activations.cuh"

namespace cuspear::kda {

template <class C>
struct Inputs {
    View<const typename C::T, 4> q, k;  // [batch, token, key head, channel]
    View<const typename C::Gate, 4> g;  // With a channel stride of 0, unless kChannelGates.
    View<const typename C::Beta, 3> beta;
    Activations<C> activations;
    Divisor group;  // Heads that share their q and k.

    INLINE int key_head(int head) const { return group.quotient(head); }
};

}  // namespace cuspear::kda
