// target = source, converted, for any strides. A thread moves kWidth neighbours of the last axis.
//
// Options: To, From; kWidth, to whose size both arrays' runs must be aligned.
#pragma once
#include "common/divisor.cuh"
#include "common/pack.cuh"
#include "ptx/grid.cuh"

namespace cuspear::array {

template <class C>
struct CopyArgs {
    View<typename C::To, 5> target;
    View<const typename C::From, 5> source;
    struct {
        int n0, n1, n2, n3, n4;
    } shape;
};

template <class C>
__global__ void copy(const __grid_constant__ CopyArgs<C> args) {
    u64 index = u64(blockIdx.x) * blockDim.x + threadIdx.x;
    const i64 i4 = split_off(index, args.shape.n4 / C::kWidth) * C::kWidth;
    const i64 i3 = split_off(index, args.shape.n3);
    const i64 i2 = split_off(index, args.shape.n2);
    const i64 i1 = split_off(index, args.shape.n1);
    const i64 i0 = index;
    ptx::wait_for_previous_launch();
    if (i0 >= args.shape.n0) return;

    typename C::From values[C::kWidth];
    load_run<C::kWidth>(values, args.source.at(i0, i1, i2, i3, i4));
    store_run<C::kWidth>(args.target.at(i0, i1, i2, i3, i4), values);
}

}  // namespace cuspear::array
