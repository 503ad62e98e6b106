// One step along K of both operands, in shared memory.
//
// Options: T, kTileM, kTileN; kTransposedA and kTransposedB, if M or N is that operand's contiguous axis.
#pragma once
#include "common/shared_tile.cuh"

namespace cuspear::gemm {

template <class C>
struct Stage {
    using T = typename C::T;
    static constexpr int kK = 128 / sizeof(T), kSlices = 4;

    template <int kExtent, bool kTransposed>
    using Operand = SharedTile<T, kTransposed ? kK : kExtent, kTransposed ? kExtent : kK>;
    static_assert(kIsHalf<T> || !(C::kTransposedA || C::kTransposedB));

    Operand<C::kTileM, C::kTransposedA> a;
    Operand<C::kTileN, C::kTransposedB> b;  // If gated, the gate's rows and then as many of the other half.
};

}  // namespace cuspear::gemm
