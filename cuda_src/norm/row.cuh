// One row of an array, shared by kRowThreads neighbouring threads in packs of kWidth values.
//
// Each thread keeps kPacks packs in registers, so a norm can make several passes and read memory once. A row
// may go on beyond those in two ways. With kLong each pass reads the rest again. With kSliced further blocks
// take the further slices, and the sums come from moments.cuh. The order of a sum depends on nothing but the
// row's length and type. See kernels/rows.py.
//
// Options: those of common/row_writer.cuh; kLong, kSliced and kTurns.
#pragma once
#include "common/divisor.cuh"
#include "common/group_sum.cuh"
#include "common/pack.cuh"
#include "common/row_writer.cuh"
#include "ptx/grid.cuh"

namespace cuspear::norm {

// Arrays are [outer, middle, inner, column].
struct Rows {
    Divisor middle, inner, slices;
    int count, columns;
    float share;  // 1 / columns.
};

// Which row a thread works on, and which of its columns.
template <class C>
struct Place {
    static constexpr int kHeld = C::kPacks * C::kRowThreads * C::kWidth;
    int index;  // Among all rows.
    int outer, middle, inner;
    int columns;  // 0 past the last row, where threads stay for the sake of the shuffles.
    int slice;

    // Neighbouring blocks of the grid take the slices of one row, and count as one here.
    static INLINE int block(const Rows& rows) {
        return C::kSliced ? rows.slices.quotient(blockIdx.x) : blockIdx.x;
    }

    INLINE explicit Place(const Rows& rows) : Place(rows, block(rows)) {}

    INLINE Place(const Rows& rows, u32 block) {
        slice = C::kSliced ? blockIdx.x - Place::block(rows) * rows.slices.value : 0;
        outer = index = block * (C::kThreads / C::kRowThreads) + threadIdx.x / C::kRowThreads;
        columns = u32(outer) < u32(rows.count) ? rows.columns : 0;
        inner = rows.inner.split_off(outer);
        middle = rows.middle.split_off(outer);
    }

    template <class T>
    INLINE T* row_of(const View<T, 4>& array) const {
        return array.at(outer, middle, inner);
    }

    // Calls visit(pack, column) for each of this thread's packs. Those not in registers are all number
    // kPacks.
    template <class Visit>
    INLINE void for_each_pack(Visit visit) const {
        for_each_held_pack(visit);
        if constexpr (C::kLong) {
            for (int pack = C::kPacks; column(pack) < columns; pack++) visit(C::kPacks, column(pack));
        }
    }

    // The sum over the whole row of term(pack, column).
    template <class Term>
    INLINE float sum(Term term) const {
        float total = 0.f;
        for_each_pack([&](int pack, int column) { total += term(pack, column); });
        return group_sum<C::kRowThreads>(total);
    }

    // Only the last can lie beyond a whole row, and a test costs as much as the work on a narrow pack.
    template <class Visit>
    INLINE void for_each_held_pack(Visit visit) const {
        if (!columns) return;
        UNROLLED_FOR (int pack = 0; pack < C::kPacks; pack++) {
            if ((!C::kSliced && pack < C::kPacks - 1) || column(pack) < columns) visit(pack, column(pack));
        }
    }

    // For an array that is row-major.
    INLINE RowWriter<C> writer(const View<typename C::T, 4>& array, const Rows& rows) const {
        return {array.data, index, rows.count, rows.columns};
    }

    INLINE int column(int pack) const {
        return slice * kHeld + (pack * C::kRowThreads + int(threadIdx.x % C::kRowThreads)) * C::kWidth;
    }
};

// A thread's part of a row whose elements have type T.
template <class C, class T>
struct Row {
    using Values = Pack<T, C::kWidth>;
    const T* start;
    Values held[C::kPacks];

    INLINE Row(const Place<C>& place, const T* start) : start(start), held{} {
        if (start)
            place.for_each_held_pack(
                [&](int pack, int column) { held[pack] = Values::load(start + column); });
    }

    INLINE Values at(int pack, int column) const {
        return pack < C::kPacks ? held[pack] : Values::load(start + column);
    }
};

// Waits for the previous launch, and calls work(place, load(place)) for each of a group's kTurns rows. All
// the loads come first.
template <class C, int kTurn = 0, class Load, class Work>
INLINE void for_each_row(const Rows& rows, Load load, Work work) {
    const Place<C> place(rows, Place<C>::block(rows) * C::kTurns + kTurn);
    if constexpr (kTurn == 0) ptx::wait_for_previous_launch();
    const auto loaded = load(place);
    if constexpr (kTurn + 1 < C::kTurns) for_each_row<C, kTurn + 1>(rows, load, work);
    work(place, loaded);
}

}  // namespace cuspear::norm
