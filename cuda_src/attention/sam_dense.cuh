// The middle pass of SAM's dense attention: adds the position bias to stored scores and turns them into
// weights, in place. One thread block for each query, whose second reading of its row comes from cache.
#pragma once
#include "attention/row_softmax.cuh"
#include "common/divisor.cuh"
#include "ptx/grid.cuh"

namespace cuspear::attention {

struct SamSoftmaxArgs {
    View<float, 4> scores;              // [batch, head, query, key], with contiguous rows.
    View<const float, 4> by_dy, by_dx;  // Each query times each row of rel_pos_h; of rel_pos_w.
    int heads, height;
    Divisor width;
};

template <class>
__global__ void sam_softmax(const __grid_constant__ SamSoftmaxArgs args) {
    const int width = args.width.value, tokens = args.height * width;
    u64 index = blockIdx.x;
    const int query = split_off(index, tokens), head = split_off(index, args.heads), batch = index;
    ptx::wait_for_previous_launch();

    // Each points at the term of a key in row or column 0; those of later ones lie before it.
    const float* row_term = args.by_dy.at(batch, head, query, query / width + args.height - 1);
    const float* column_term = args.by_dx.at(batch, head, query, query % width + width - 1);
    float* scores = args.scores.at(batch, head, query);
    row_softmax(scores, tokens, [&](int key) {
        int y = key;
        const int x = args.width.split_off(y);
        return scores[key] + row_term[-y] + column_term[-x];
    });
}

}  // namespace cuspear::attention
