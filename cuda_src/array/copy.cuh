// target = source, converted, for any strides.
//
// Options: To, From; kRuns and kWidth, along the last axis. Both arrays' runs must be aligned to their size,
// unless kRealigns: then the types are the same, the last axis is contiguous, and a thread writes an aligned
// 16 bytes.
#pragma once
#include "common/pack.cuh"
#include "common/realign.cuh"
#include "common/runs.cuh"
#include "ptx/grid.cuh"

namespace cuspear::array {

template <class C>
struct CopyArgs {
    View<typename C::To, 5> target;
    View<const typename C::From, 5> source;
    struct {
        int n0, n1, n2, n3, n4;
    } shape;
    RowShare share;
};

// Fills the aligned run of `target` that holds `column`, as far as it lies in the row.
template <class T>
INLINE void copy_realigned(T* target, const T* source, int column, int length) {
    using Window = AlignedRuns<T, 2>;
    const int first = column - Window::past_boundary(target);
    const u32 wanted = (1u << clamp(length - first, 0, Window::kRunLength)) - 1 & ~0u << max(-first, 0);
    Window window;
    window.load(source + first, wanted);
    window.drop(Window::past_boundary(source + first));
    window.store(target + first, wanted);
}

template <class C>
__global__ void copy(const __grid_constant__ CopyArgs<C> args) {
    const Runs<C::kRuns, C::kWidth> runs(args.share);
    u64 index = runs.row;
    const i64 i3 = split_off(index, args.shape.n3);
    const i64 i2 = split_off(index, args.shape.n2);
    const i64 i1 = split_off(index, args.shape.n1);
    const i64 i0 = index;
    ptx::wait_for_previous_launch();
    if (i0 >= args.shape.n0) return;

    const auto* source = args.source.at(i0, i1, i2, i3);
    auto* target = args.target.at(i0, i1, i2, i3);
    if constexpr (C::kRealigns) {
        copy_realigned(target, source, runs.first, args.shape.n4);
    } else {
        typename C::From values[C::kRuns][C::kWidth] = {};
        runs.for_each(
            [&](int run, int i4) { load_run<C::kWidth>(values[run], source + i4 * args.source.stride[4]); });
        runs.for_each(
            [&](int run, int i4) { store_run<C::kWidth>(target + i4 * args.target.stride[4], values[run]); });
    }
}

}  // namespace cuspear::array
