// Numbering the work of a product: output tiles, for each split of K, for each matrix of the batch.
#pragma once
#include "common/divisor.cuh"

namespace cuspear::gemm {

struct Job {
    int outer, inner;  // The two batch axes.
    int split;
    int tile_row, tile_column;
    int first_step, steps;  // Along K.
};

// Tiles go down bands of a few rows, so that those running together share operands in L2.
struct Schedule {
    Divisor tiles, band_tiles, band_rows, last_band_rows;
    Divisor splits, inner;
    int rows;  // Of tiles.
    int steps, steps_per_split;
    int jobs;

    INLINE Job job(int index) const {
        int band = tiles.split_off(index);
        int column = band_tiles.split_off(band);
        const int first_row = band * band_rows.value;
        const int row = first_row + band_rows.value <= rows ? band_rows.split_off(column)
                                                            : last_band_rows.split_off(column);
        const int split = splits.split_off(index), inner_index = inner.split_off(index);
        const int first_step = split * steps_per_split;
        return {index,
                inner_index,
                split,
                first_row + row,
                column,
                first_step,
                min(steps - first_step, steps_per_split)};
    }
};

}  // namespace cuspear::gemm
