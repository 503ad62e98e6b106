// Where a token stands in its sequence, packed or not.
#pragma once
#include "common/divisor.cuh"
#include "common/packing.cuh"

namespace cuspear::rope {

struct Token {
    bool exists;
    int row, column;  // In the data.
    int sequence;     // `Packing::count` for a token that lies in none.
    int index;        // Among the tokens that its sequence has in this call.
};

// Each row of a block's threads has one token. Whatever the offsets, index < packing.length(sequence).
INLINE Token token_of_this_thread(const Packing& packing) {
    u64 row = u64(blockIdx.x) * blockDim.y + threadIdx.y;
    const int column = split_off(row, packing.tokens);
    if (row >= (packing.cu_seqlens ? 1 : packing.count)) return {false, 0, 0, packing.count, 0};
    if (!packing.cu_seqlens) return {true, int(row), column, int(row), column};

    const int sequence = packing.find(column, [&](int n) { return packing.boundary(n); });
    const int index = column - packing.boundary(sequence);
    return {true, 0, column, index < 0 ? packing.count : sequence, index};
}

}  // namespace cuspear::rope
