// Lists a grid's keys and values as sam_patch_scores.cuh takes them, and pads the bias terms to match.
//
//     place (band, row, i) holds the token at (rows - 1 - row, columns - 1 - (band * kWidth + i))
//
// The order is reversed because that of the terms is. Places beyond the grid get zeros, and terms of
// -infinity. A thread moves 16 bytes of k and of v. Options: T, kWidth.
#pragma once
#include "attention/scores.cuh"
#include "common/divisor.cuh"
#include "ptx/grid.cuh"

namespace cuspear::attention {

// One axis of the grid.
struct PatchedAxis {
    View<float, 4> terms;  // [batch, head, query, place]
    int length, padded;
    int stride;  // In tokens.
};

template <class C>
struct SamPatchesArgs {
    View<typename C::T, 4> listed_k, listed_v;  // [batch, head, place, channel]
    View<const typename C::T, 4> k, v;          // All four have 16-byte aligned rows.
    PatchedAxis rows, columns;
    Divisor band_keys, blocks_per_head, heads;
    int keys;  // With the padding.
};

template <class C>
__global__ void sam_patches(const __grid_constant__ SamPatchesArgs<C> args) {
    using Chunk = Pack<typename C::T, 16 / sizeof(typename C::T)>;
    int batch = blockIdx.x;
    const int place = args.blocks_per_head.split_off(batch) * blockDim.y + threadIdx.y;
    const int head = args.heads.split_off(batch), channel = threadIdx.x * 16 / sizeof(typename C::T);
    int band = place;
    const int in_band = args.band_keys.split_off(band);
    const int y = args.rows.length - 1 - in_band / C::kWidth,
              x = args.columns.length - 1 - (band * C::kWidth + in_band % C::kWidth);
    ptx::wait_for_previous_launch();
    if (place >= args.keys) return;

    Chunk key = {}, value = {};
    if (y >= 0 && x >= 0) {
        const int token = y * args.rows.stride + x * args.columns.stride;
        key = Chunk::load(args.k.at(batch, head, token) + channel);
        value = Chunk::load(args.v.at(batch, head, token) + channel);
        const auto pad = [&](const PatchedAxis& axis) {
            for (int i = axis.length + threadIdx.x; i < axis.padded; i += blockDim.x)
                axis.terms.at(batch, head, token)[i] = -kInfinity;
        };
        pad(args.rows), pad(args.columns);
    }
    key.store(args.listed_k.at(batch, head, place) + channel);
    value.store(args.listed_v.at(batch, head, place) + channel);
}

}  // namespace cuspear::attention
