// The two products of attention for a warp's kStrips strips, from tiles in shared memory:
// s = q k' and o += s v. 16-bit types use mma.sync. float uses multiply-adds, in the same layout.
#pragma once
#include "attention/strip.cuh"
#include "common/shared_tile.cuh"

namespace cuspear::attention {

template <class C, int kStrips>
struct TensorCoreProducts {
    using T = typename C::T;
    using Scores = float[kStrips][C::kKeys / 2];
    static constexpr int kSlices = C::kDim / 16;
    static constexpr bool kHoldsQueries =
        C::kHoldsQueries;  // In registers, rather than reading them each step.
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
                k.template load_b<false>(b, key, slice);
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
                v.template load_b<true>(b, channel, slice);
                UNROLLED_FOR (int i = 0; i < kStrips; i++) multiply(strips[i].o + channel / 2, a[i], b);
            }
        }
    }

  private:
    template <class Tile>
    INLINE void load_queries(const Tile& q, int first_row, int slice) {
        UNROLLED_FOR (int i = 0; i < kStrips; i++)
            q.template load_a<false>(held[i][slice], first_row + 16 * i, slice);
    }
    static INLINE void multiply(float* d, const u32 (&a)[4], const u32 (&b)[4]) {
        ptx::mma<T>(d, a, b[0], b[1]);
        ptx::mma<T>(d + 4, a, b[2], b[3]);
    }
};

template <class C>
struct FloatProducts {
    using Scores = float[1][C::kKeys / 2];

    template <class Tile>
    INLINE void begin(const Tile&, int) {}

    template <class QueryTile, class KeyTile>
    INLINE void scores(Scores& s, QueryTile& q, int first_row, KeyTile& k) {
#pragma unroll 2
        for (int channel = 0; channel < C::kDim; channel += 4) {
            float query[2][4], key[4];
            UNROLLED_FOR (int r = 0; r < 2; r++)
                load_run<4>(query[r], q.at(first_row + ptx::lane() / 4 + 8 * r, channel));
            UNROLLED_FOR (int j = 0; j < C::kKeys / 4; j++) {
                load_run<4>(key, k.at(j / 2 * 8 + ptx::lane() % 4 * 2 + j % 2, channel));
                UNROLLED_FOR (int r = 0; r < 2; r++) {
                    float& dot = s[0][j / 2 * 4 + 2 * r + j % 2];
                    UNROLLED_FOR (int c = 0; c < 4; c++) dot = fmaf(query[r][c], key[c], dot);
                }
            }
        }
    }

    template <class Tile>
    INLINE void add_values(Strip<C> (&strips)[1], const Scores& s, Tile& v) {
#pragma unroll 1
        for (int owner = 0; owner < 4; owner++) {  // The lane of the quad that holds these weights.
            UNROLLED_FOR (int j = 0; j < C::kKeys / 4; j++) {
                float weight[2], value[2];
                UNROLLED_FOR (int r = 0; r < 2; r++)
                    weight[r] = __shfl_sync(kWholeWarp, s[0][j / 2 * 4 + 2 * r + j % 2], owner, 4);
                UNROLLED_FOR (int channel = 0; channel < C::kDim; channel += 8) {
                    load_run<2>(value, v.at(j / 2 * 8 + 2 * owner + j % 2, channel + ptx::lane() % 4 * 2));
                    float* o = strips[0].o + channel / 2;
                    UNROLLED_FOR (int i = 0; i < 4; i++) o[i] = fmaf(weight[i / 2], value[i % 2], o[i]);
                }
            }
        }
    }
};

}  // namespace cuspear::attention
