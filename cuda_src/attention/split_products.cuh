// The two products of attention (see warp_products.cuh) for float, on tensor cores and to float's accuracy.
//
// tf32 keeps 11 of a float's 24 bits, so each operand is split into that part and the rest:
//
//     a b = a.high b.high + a.high b.low + a.low b.high,   to about 2^-21 of a b
//
// Tensor cores also truncate their sums, an error that grows with the length. So they sum only kRun slices,
// the small terms first, and an ordinary addition takes it from there.
#pragma once
#include "attention/warp_products.cuh"

namespace cuspear::attention {

// Rounding the high part costs an instruction more than truncating it. Done in one operand, it keeps
// a.low b.low, which is left out, from always having the sign of the product.
template <int kWords, bool kRounds>
struct SplitFragment {
    u32 high[kWords], low[kWords];

    INLINE void set(int i, float value) {
        high[i] = __float_as_uint(value) + (kRounds ? 0x1000 : 0) & 0xffffe000;
        low[i] = __float_as_uint(value - __uint_as_float(high[i]));
    }
};

// With kIsTransposed, `scores` takes k for q and q for k, and gives the very same bits.
template <class C, int kStrips, bool kIsTransposed = false>
struct SplitProducts {
    using Scores = float[kStrips][C::kKeys / 2];
    static constexpr int kRun = 2;

    template <class Tile>
    INLINE void begin(const Tile&, int) {}

    template <class QueryTile, class KeyTile>
    INLINE void scores(Scores& s, QueryTile& q, int first_row, KeyTile& k) {
        constexpr int kPanel = KeyTile::kPanelColumns;
        constexpr int kUnrolled = 2 / kStrips;  // More would spill.
        const u32 lane = ptx::lane();
#pragma unroll 1
        for (int panel = 0; panel < KeyTile::kPanels; panel++) {
#pragma unroll kUnrolled
            for (int channel = 0; channel < kPanel; channel += 8 * kRun) {
                if (C::kDim % kPanel && panel * kPanel + channel >= C::kDim) break;
                u32 words[4];
                SplitFragment<4, !kIsTransposed> a[kStrips][kRun];
                UNROLLED_FOR (int i = 0; i < kStrips * kRun; i++) {
                    const u32 mine = QueryTile::offset(lane % 16, channel + i % kRun * 8 + lane / 16 * 4);
                    ptx::load_matrices<false>(words, q.box(panel, first_row + i / kRun * 16) + mine);
                    UNROLLED_FOR (int w = 0; w < 4; w++)
                        a[i / kRun][i % kRun].set(w, __uint_as_float(words[w]));
                }
                UNROLLED_FOR (int key = 0; key < C::kKeys; key += 8) {
                    SplitFragment<2, kIsTransposed> b[kRun];
                    UNROLLED_FOR (int j = 0; j < kRun; j += 2) {
                        const u32 mine = KeyTile::offset(lane % 8, channel + 8 * j + lane / 8 * 4);
                        ptx::load_matrices<false>(words, k.box(panel, key) + mine);
                        UNROLLED_FOR (int w = 0; w < 4; w++)
                            b[j + w / 2].set(w % 2, __uint_as_float(words[w]));
                    }
                    UNROLLED_FOR (int i = 0; i < kStrips; i++) add_product(s[i] + key / 2, a[i], b);
                }
            }
        }
    }

    // A slice takes its even keys first, so that a lane's weights are its part of the left operand.
    // The weights move down through `s` as they are used.
    template <class Tile>
    INLINE void add_values(Strip<C> (&strips)[kStrips], Scores& s, Tile& v) {
        add_values(strips, s, v, strips[0].problem.dim);
    }
    template <class Tile>
    INLINE void add_values(Strip<C> (&strips)[kStrips], Scores& s, Tile& v, int dim) {
        constexpr int kPanel = Tile::kPanelColumns, kRun = C::kKeys > 8 ? SplitProducts::kRun : 1;
        constexpr int kBatch = kStrips > 1 || C::kDim > 192 ? 32 : 64;
#pragma unroll 1
        for (int key = 0; key < C::kKeys; key += 8 * kRun) {
            SplitFragment<4, true> a[kStrips][kRun];
            UNROLLED_FOR (int i = 0; i < kStrips; i++) {
                UNROLLED_FOR (int j = 0; j < 4 * kRun; j++) a[i][j / 4].set(j % 2 * 2 + j / 2 % 2, s[i][j]);
                UNROLLED_FOR (int j = 4 * kRun; j < C::kKeys / 2; j++) s[i][j - 4 * kRun] = s[i][j];
            }
            UNROLLED_FOR (int channel = 0; channel < C::kDim; channel += 8) {
                // This also keeps ptxas from starting more products than it has registers for.
                if (channel > 0 && channel % kBatch == 0 && channel >= dim) break;
                SplitFragment<2, false> b[kRun];
                UNROLLED_FOR (int j = 0; j < 2 * kRun; j++) {
                    const float* mine =
                        v.at(lanes_first_column() + j % 2, channel % kPanel + ptx::lane() / 4);
                    b[j / 2].set(j % 2, mine[(channel / kPanel * C::kKeys + key + j / 2 * 8) * kPanel]);
                }
                UNROLLED_FOR (int i = 0; i < kStrips; i++) add_product(strips[i].o + channel / 2, a[i], b);
            }
        }
    }

  private:
    template <class Left, class Right, int kRun>
    static INLINE void add_product(float* sums, const Left (&a)[kRun], const Right (&b)[kRun]) {
        float d[4] = {};
        UNROLLED_FOR (int j = 0; j < kRun; j++) {
            if (!kIsTransposed) ptx::mma<float>(d, a[j].low, b[j].high[0], b[j].high[1]);
            ptx::mma<float>(d, a[j].high, b[j].low[0], b[j].low[1]);
            if (kIsTransposed) ptx::mma<float>(d, a[j].low, b[j].high[0], b[j].high[1]);
        }
        UNROLLED_FOR (int j = 0; j < kRun; j++) ptx::mma<float>(d, a[j].high, b[j].high[0], b[j].high[1]);
        UNROLLED_FOR (int i = 0; i < 4; i++) sums[i] += d[i];
    }
};

template <class C, int kStrips>
using ForwardProducts =
    Either<kIsHalf<typename C::T>, TensorCoreProducts<C, kStrips>, SplitProducts<C, kStrips>>;

}  // namespace cuspear::attention
