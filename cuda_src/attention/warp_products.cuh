// The two products of attention for a warp's kStrips strips, from tiles in shared memory:
// s = q k' and o += s v. These are for 16-bit types; split_products.cuh has those for float.
#pragma once
#include "attention/strip.cuh"
#include "common/shared_tile.cuh"

namespace cuspear::attention {

template <class C, int kStrips>
struct TensorCoreProducts {
    using T = typename C::T;
    using Scores = float[kStrips][C::kKeys / 2];
    static constexpr int kSlices = C::kDim / 16;
    // In registers, rather than reading them each step.
    static constexpr bool kHoldsQueries = C::kHoldsQueries;
    u32 held[kStrips][kSlices][4];

    template <class Tile>
    INLINE void begin(const Tile& q, int first_row) {
        UNROLLED_FOR (int slice = 0; slice < kSlices && kHoldsQueries; slice++)
            load_queries(q, first_row, slice);
    }

    template <class QueryTile, class KeyTile>
    INLINE void scores(Scores& s, QueryTile& q, int first_row, KeyTile& k) {
        UNROLLED_FOR (int slice = 0; slice < kSlices; slice++) {
            if constexpr (!kHoldsQueries) load_queries(q, first_row, slice);
            UNROLLED_FOR (int key = 0; key < C::kKeys; key += 16) {
                u32 b[4];
                load_square<false>(b, k, key, 16 * slice, {lane / 16 * 8 + lane % 8, lane / 8 % 2 * 8});
                UNROLLED_FOR (int i = 0; i < kStrips; i++) multiply(s[i] + key / 2, held[i][slice], b);
            }
        }
    }

    template <class Tile>
    INLINE void add_values(Strip<C> (&strips)[kStrips], const Scores& s, Tile& v) {
        UNROLLED_FOR (int slice = 0; slice < C::kKeys / 16; slice++) {
            u32 a[kStrips][4];
            UNROLLED_FOR (int i = 0; i < kStrips; i++) ptx::round_fragment<T>(a[i], s[i] + 8 * slice);
            UNROLLED_FOR (int channel = 0; channel < C::kDim; channel += 16) {
                u32 b[4];
                load_square<true>(b, v, 16 * slice, channel, {lane % 16, lane / 16 * 8});
                UNROLLED_FOR (int i = 0; i < kStrips; i++) multiply(strips[i].o + channel / 2, a[i], b);
            }
        }
    }

  private:
    const u32 lane = ptx::lane();
    struct Place {
        u32 row, column;
    };

    // The 16 x 16 at (row, column), of which this lane addresses `mine`. Only the place within a panel's
    // first 16 rows is swizzled, so a few registers and immediate offsets serve every load.
    template <bool kTransposed, class Tile>
    static INLINE void load_square(u32 (&m)[4], const Tile& tile, int row, int column, Place mine) {
        const u32 swizzled = Tile::offset(mine.row, mine.column + column % Tile::kPanelColumns);
        ptx::load_matrices<kTransposed>(m, tile.box(column / Tile::kPanelColumns, row) + swizzled);
    }
    template <class Tile>
    INLINE void load_queries(const Tile& q, int first_row, int slice) {
        UNROLLED_FOR (int i = 0; i < kStrips; i++)
            load_square<false>(held[i][slice], q, first_row + 16 * i, 16 * slice, {lane % 16, lane / 16 * 8});
    }
    static INLINE void multiply(float* d, const u32 (&a)[4], const u32 (&b)[4]) {
        ptx::mma<T>(d, a, b[0], b[1]);
        ptx::mma<T>(d + 4, a, b[2], b[3]);
    }
};

}  // namespace cuspear::attention
