// One row of an array, shared by kRowThreads neighbouring threads in packs of kWidth values.
//
// Each thread keeps kPacks packs in registers, so a norm can make several passes and read memory once. Only
// with kLong does the row go on beyond those, and each pass reads the rest again. The order of a sum depends
// on nothing but the row's length and type. See kernels/rows.py.
//
// Options: T; kWidth, kPacks and kLong; kRowThreads, and kThreads in a block.
#pragma once
#include "common/divisor.cuh"
#include "common/group_sum.cuh"
#include "common/pack.cuh"

namespace cuspear::norm {

// Arrays are [outer, middle, inner, column].
struct Rows {
    Divisor middle, inner;
    int count, columns;
};

// Which row a thread works on, and which of its columns.
template <class C>
struct Place {
    int outer, middle, inner;
    int columns;  // 0 past the last row, where threads stay for the sake of the shuffles.

    INLINE explicit Place(const Rows& rows, u32 block = blockIdx.x) {
        outer = block * (C::kThreads / C::kRowThreads) + threadIdx.x / C::kRowThreads;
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
        UNROLLED_FOR (int pack = 0; pack < C::kPacks; pack++) {
            if (column(pack) < columns) visit(pack, column(pack));
        }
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

    static INLINE int column(int pack) {
        return (pack * C::kRowThreads + threadIdx.x % C::kRowThreads) * C::kWidth;
    }
};

// A thread's part of a row whose elements have type T.
template <class C, class T>
struct Row {
    using Values = Pack<T, C::kWidth>;
    const T* start;
    Values held[C::kPacks];

    INLINE Row(const Place<C>& place, const T* start) : start(start), held{} {
        UNROLLED_FOR (int pack = 0; pack < C::kPacks; pack++) {
            if (start && place.column(pack) < place.columns)
                held[pack] = Values::load(start + place.column(pack));
        }
    }

    INLINE Values at(int pack, int column) const {
        return pack < C::kPacks ? held[pack] : Values::load(start + column);
    }
};

}  // namespace cuspear::norm
