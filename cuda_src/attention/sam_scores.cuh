// SAM's position bias, as scores (see scores.cuh). For a query at (y, x) of the grid and a key at (y', x'):
//
//     score = scale q . k + by_row[query, y'] + by_column[query, x']
//     by_row[query, y'] = q . rel_pos_h[y - y' + height - 1], and by_column likewise
#pragma once
#include "attention/strip_scores.cuh"
#include "ptx/mma.cuh"

namespace cuspear::attention {

// Each warp makes its own queries' terms, and keeps them in shared memory, divided by the scale. A tile holds
// whole rows of the grid, so a thread meets the same x' in every tile. Its dot products start from the bias,
// and the softmax folds the scale, which must be positive, into its exponent.
//
// T is a 16-bit type. Rows are whole 16-byte packs, and aligned.
template <class T, int kHeight, int kWidth>
struct SamBias {
    View<const T, 4> q;
    View<const T, 2> rel_pos_h, rel_pos_w;
    int dim;
    float inverse_scale;
};

template <class T, int kHeight, int kWidth, int kKeys>
constexpr int kKeysPerStep<SamBias<T, kHeight, kWidth>, kKeys> = kKeys / kWidth * kWidth;

template <class C, class T, int kHeight, int kWidth>
struct StripScores<C, SamBias<T, kHeight, kWidth>> : PlainStripScores {
    static_assert(kWidth <= C::kKeys);
    static constexpr int kGridRows = C::kKeys / kWidth;  // In a tile.
    // A quad's eight columns may run on into the next row of the grid, so by_column's first eight entries
    // follow its last again. by_row has room for a last tile that overhangs. The pitches spread the banks.
    static constexpr int kColumnPitch = ceil_div(kWidth, 16) * 16 + 8;
    static constexpr int kRowPitch = ceil_div(kHeight, kGridRows) * kGridRows | 1;
    static constexpr int kScratchFloats = 16 * (kColumnPitch + kRowPitch);
    static constexpr bool kPresetsDots = true;

    float *const by_column, *const by_row;  // Of this thread's first query. The second's are 8 pitches on.
    float first_rows_term[2];

    INLINE StripScores(const SamBias<T, kHeight, kWidth>& bias, const Job&, const Query (&queries)[2],
                       float* scratch)
        : by_column(scratch + ptx::lane() / 4 * kColumnPitch),
          by_row(scratch + 16 * kColumnPitch + ptx::lane() / 4 * kRowPitch) {
        Channels q[2];
        int y[2], x[2];
        UNROLLED_FOR (int r = 0; r < 2; r++) {
            q[r] = load(bias.q.at(queries[r].batch, queries[r].head, queries[r].token), bias.dim);
            y[r] = u32(queries[r].token) / kWidth, x[r] = u32(queries[r].token) % kWidth;
        }
        __syncwarp();
        make_terms<kHeight>(bias, q, bias.rel_pos_h, y,
                            [&](int r, int place, float term) { by_row[8 * r * kRowPitch + place] = term; });
        make_terms<kWidth>(bias, q, bias.rel_pos_w, x, [&](int r, int place, float term) {
            by_column[8 * r * kColumnPitch + place] = term;
            if (kWidth > 8 && kWidth % 8 && place < 8)
                by_column[8 * r * kColumnPitch + kWidth + place] = term;
        });
        __syncwarp();
    }

    // The term of the tile's first grid row is its shift, so that row's scores need no addition.
    INLINE void start_tile(float* s, int first_key) {
        const int mine = lanes_first_column();
        UNROLLED_FOR (int r = 0; r < 2; r++) {
            const float* terms = by_row + 8 * r * kRowPitch + u32(first_key) / kWidth;
            first_rows_term[r] = terms[0];
            const auto biased = [&](float term, int y) {
                return y == 0 ? term : y < kGridRows ? term + (terms[y] - first_rows_term[r]) : -kInfinity;
            };
            UNROLLED_FOR (int column = 0; column < C::kKeys; column += 8) {
                if constexpr (kWidth < 8) {  // A quad's columns may span many rows of the grid.
                    UNROLLED_FOR (u32 i = 0, key = column + mine; i < 2; i++, key++)
                        s[column / 2 + 2 * r + i] =
                            biased(by_column[8 * r * kColumnPitch + key % kWidth], key / kWidth);
                    continue;
                }
                const int y = column / kWidth, x = column % kWidth;
                const float* source = by_column + 8 * r * kColumnPitch + x + mine;
                float pair[2];
                if (x % 2) {
                    pair[0] = source[0], pair[1] = source[1];
                } else {
                    load_run<2>(pair, source);
                }
                UNROLLED_FOR (int i = 0; i < 2; i++) {
                    const bool is_in_next_row = x + 6 + i >= kWidth && x + mine + i >= kWidth;
                    s[column / 2 + 2 * r + i] = is_in_next_row ? biased(pair[i], y + 1) : biased(pair[i], y);
                }
            }
        }
    }
    INLINE float shift(int r) const { return first_rows_term[r]; }

  private:
    // A lane's 8 of each 32 channels. Both operands of the products take them in this order, so any will do.
    struct Channels {
        Pack<T, 8> packs[ceil_div(C::kDim, 32)];
    };
    static INLINE Channels load(const T* row, int dim) {
        Channels channels = {};
        UNROLLED_FOR (int first = 0; first < C::kDim; first += 32) {
            const int channel = first + ptx::lane() % 4 * 8;
            if (channel < dim) channels.packs[first / 32] = Pack<T, 8>::load(row + channel);
        }
        return channels;
    }

    // Calls keep(r, j, q[r] . table[place[r] - j + kSide - 1] / scale) for each j, in one lane of the quad.
    template <int kSide, class Keep>
    static INLINE void make_terms(const SamBias<T, kHeight, kWidth>& bias, const Channels (&q)[2],
                                  const View<const T, 2>& table, const int (&place)[2], Keep keep) {
        constexpr int kGroups = C::kDim <= 64 ? 5 : 3;  // Of 8 rows of the table, which are loaded together.
        const int begin = __reduce_min_sync(kWholeWarp, min(place[0], place[1]));
        const int end = __reduce_max_sync(kWholeWarp, max(place[0], place[1])) + kSide;
#pragma unroll 1
        for (int first = begin; first < end; first += 8 * kGroups) {
            Channels rows[kGroups];
            UNROLLED_FOR (int group = 0; group < kGroups; group++)
                rows[group] = load(table.at(min(first + 8 * group + ptx::lane() / 4, end - 1)), bias.dim);
            UNROLLED_FOR (int group = 0; group < kGroups; group++) {
                float d[4] = {};
                UNROLLED_FOR (int slice = 0; slice < 2 * ceil_div(C::kDim, 32); slice++) {
                    const auto word = [&](const Channels& of, int i) {
                        return of.packs[slice / 2].words[slice % 2 * 2 + i];
                    };
                    ptx::mma<T>(d, {word(q[0], 0), word(q[1], 0), word(q[0], 1), word(q[1], 1)},
                                word(rows[group], 0), word(rows[group], 1));
                }
                UNROLLED_FOR (int i = 0; i < 4; i++) {
                    const int j =
                        place[i / 2] + kSide - 1 - (first + 8 * group + lanes_first_column() + i % 2);
                    if (u32(j) < kSide) keep(i / 2, j, d[i] * bias.inverse_scale);
                }
            }
        }
    }
};

}  // namespace cuspear::attention
