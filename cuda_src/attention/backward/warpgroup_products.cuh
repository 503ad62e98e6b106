// The products of warp_products.cuh by wgmma, for a warpgroup whose warps have a strip each. Needs sm_90a.
#pragma once
#include "attention/strip.cuh"
#include "common/shared_tile.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"

namespace cuspear::attention {

// The descriptors of an operand's slices. They are worked out afresh for each product: left alone, the
// compiler keeps all of them in registers for the whole job.
template <bool kTransposed, class Tile>
INLINE auto slices(const Tile& tile, int mn = 0) {
    const u64 first = tile.template descriptor<kTransposed>(0, 0);
    u32 low[] = {u32(tile.template descriptor<kTransposed>(mn, 0))};
    ptx::pin(low);
    return [&tile, first, start = low[0]](int slice) {
        return first >> 32 << 32 |
               (start + u32(tile.template descriptor<kTransposed>(0, slice)) - u32(first));
    };
}

// Issues dots = 64 rows from `first_row`, times the columns, over kDim channels.
template <class T, int kDim, int N, class RowTile, class ColumnTile>
INLINE void start_dots(float (&dots)[N], const RowTile& rows, int first_row, const ColumnTile& columns) {
    const auto a = slices<false>(rows, first_row);
    const auto b = slices<false>(columns);
    UNROLLED_FOR (int slice = 0; slice < kDim / 16; slice++)
        ptx::Wgmma<2 * N>::template from_shared<T, false, false>(dots, a(slice), b(slice), slice > 0);
}

// Issues sums += weights times the columns.
template <class T, int N, int kWords, class ColumnTile>
INLINE void start_weighted(float (&sums)[N], const u32 (&weights)[kWords], const ColumnTile& columns) {
    const auto b = slices<true>(columns);
    UNROLLED_FOR (int slice = 0; slice < kWords / 4; slice++)
        ptx::Wgmma<2 * N>::template from_registers<T, true>(sums, weights + 4 * slice, b(slice), true);
}

template <class C>
struct WarpgroupProducts {
    using T = typename C::T;
    using Scores = float[1][C::kKeys / 2];

    // Only starts them: see `wait`.
    template <class RowTile, class ColumnTile>
    INLINE void scores(Scores& s, RowTile& rows, int first_row, ColumnTile& columns) {
        ptx::wgmma_fence();
        start_dots<T, C::kDim>(s[0], rows, first_row / 64 * 64, columns);
        ptx::wgmma_commit();
    }

    template <int kLater>
    static INLINE void wait(Scores& s) {
        ptx::wgmma_wait<kLater>();
        ptx::pin(s[0]);
    }

    template <class Tile>
    INLINE void add_values(Strip<C> (&strips)[1], const Scores& s, Tile& columns) {
        u32 weights[C::kKeys / 4];
        UNROLLED_FOR (int i = 0; i < C::kKeys / 4; i++)
            weights[i] = ptx::pack_pair<T>(s[0][2 * i], s[0][2 * i + 1]);
        ptx::pin(weights);
        ptx::pin(strips[0].o);
        ptx::wgmma_fence();
        start_weighted<T>(strips[0].o, weights, columns);
        ptx::wgmma_commit();
        ptx::wgmma_wait<0>();
        ptx::pin(strips[0].o);
    }
};

}  // namespace cuspear::attention
