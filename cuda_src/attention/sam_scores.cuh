// SAM's position bias, as scores (see scores.cuh). For a key at (y, x) of the grid:
//
//     score = scale q . k + by_row[query, y] + by_column[query, x]
//
// The two tables are [batch, head, query, y or x] in float, with the last axis contiguous and reversed.
#pragma once
#include "attention/scores.cuh"
#include "common/divisor.cuh"

namespace cuspear::attention {

struct SamBias {
    View<const float, 4> by_row, by_column;
    Divisor width;
    int height;
    float scale;

    // Entries 0 of a query's tables, from which the others are counted backwards.
    INLINE const float* rows_of(const Query& q) const {
        return by_row.at(q.batch, q.head, q.token) + height - 1;
    }
    INLINE const float* columns_of(const Query& q) const {
        return by_column.at(q.batch, q.head, q.token) + width.value - 1;
    }

    // For any grid, at two loads a score.
    INLINE auto row(const Query& query) const {
        return plain_row([this, rows = rows_of(query), columns = columns_of(query)](float dot, Key key) {
            int y = key.index;
            const int x = width.split_off(y);
            return fmaf(dot, scale, columns[-x]) + rows[-y];
        });
    }
};

// For tiles of kKeys that hold whole rows of a grid of even width. Then a thread meets the same few x in
// every tile, so their bias stays in registers, and a tile needs one number for each of its grid rows.
template <int kWidth, int kKeys>
struct AlignedSamBias : SamBias {
    static_assert(kKeys % kWidth == 0 && kWidth % 2 == 0 && kWidth >= 8);
    // A thread's columns are 8 apart, so their x repeat after this many.
    static constexpr int kPeriod = kWidth / (kWidth % 8 == 0 ? 8 : kWidth % 4 == 0 ? 4 : 2);

    struct Row {
        const AlignedSamBias& bias;
        const float* rows;
        float of_column[kPeriod][2], of_row[kKeys / kWidth];

        INLINE void start_tile(int first_key) {
            UNROLLED_FOR (int y = 0; y < kKeys / kWidth; y++) {
                of_row[y] = rows[-min(int(u32(first_key) / kWidth) + y, bias.height - 1)];
            }
        }
        INLINE float operator()(float dot, Key key) const {
            const float partial = fmaf(dot, bias.scale, of_column[key.column / 8 % kPeriod][key.column % 2]);
            if constexpr (kKeys == kWidth) return partial;
            // The eight columns of the four lanes may straddle two grid rows.
            const int y = key.column / kWidth, y_of_last_lane = (key.column + 6) / kWidth;
            const bool is_in_next_row = key.column + ptx::lane() % 4 * 2 >= y_of_last_lane * kWidth;
            return partial + (y != y_of_last_lane && is_in_next_row ? of_row[y_of_last_lane] : of_row[y]);
        }
        INLINE float shift() const { return kKeys == kWidth ? of_row[0] : -0.f; }
    };

    INLINE Row row(const Query& query) const {
        Row row = {*this, rows_of(query)};
        const float* columns = columns_of(query);
        UNROLLED_FOR (int i = 0; i < kPeriod; i++) {
            const int x = (8 * i + ptx::lane() % 4 * 2) % kWidth;
            row.of_column[i][0] = columns[-x];
            row.of_column[i][1] = columns[-x - 1];
        }
        return row;
    }
};

}  // namespace cuspear::attention
