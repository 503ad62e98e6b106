// An attention call as the flash kernels see it, and its jobs: a tile of query rows and a run of key tiles.
//
// `packed_heads` query heads of one key head share a tile, as row = token * packed_heads + head, so that
// short queries still fill it and keys are read once. With kSplit, each tile's keys are shared out among
// several jobs, which leave their sums for combine.cuh.
//
// Options: T; kDim, the head dim rounded up to 16; kRows and kKeys, the tile; Mask; Score; kSplit.
#pragma once
#include "attention/masks.cuh"
#include "attention/scores.cuh"
#include "common/divisor.cuh"
#include "common/packing.cuh"

namespace cuspear::attention {

struct Job {
    int batch, first_head, split;
    int query_offset, queries;  // The sequence's first token in q, and its length.
    int first_row, rows;        // Rows count from the sequence's first; `rows` may be 0 or less.
    int key_batch, key_head;
    int key_offset, keys;  // The sequence's first token in k, and its length.
    int first_key, steps;  // Of kStep keys each.
    bool overflowed;       // Its length is beyond the cache's capacity.
};

template <class C>
struct Problem {
    static constexpr int kStep = kKeysPerStep<typename C::Score, C::kKeys>;

    // [batch, head, token, channel]. If kSplit: [batch, head, token, split * channel], not yet normalised.
    View<Either<C::kSplit, float, typename C::T>, 4> out;
    // The optional log-sum-exp, with one channel. If kSplit: each split's peak and sum.
    View<float, 4> statistics;
    Packing packing;                // Of q, and without kv_lengths of k too.
    View<const int, 1> kv_lengths;  // Optional.
    typename C::Mask mask;
    typename C::Score score;
    Divisor splits, head_tiles, packed_heads, group;  // A group's query heads share a key head.
    int key_capacity, dim;
    float rate;  // See softmax.cuh.

    // `tile` numbers the row tiles of one head; `rest` numbers splits, then heads, then batch rows.
    // kByWarp promises that a whole warp asks for the same job.
    template <bool kByWarp = false>
    INLINE Job job(int tile, int rest) const {
        Job job = {};
        job.split = C::kSplit ? splits.split_off(rest) : 0;
        job.first_head = head_tiles.split_off(rest) * packed_heads.value;
        job.key_head = group.quotient(job.first_head);
        int sequence = job.batch = rest;
        if (packing.cu_seqlens) {
            const auto first_tile = [&](int n) {
                return packing.boundary(n) * packed_heads.value / C::kRows + n;
            };
            sequence = kByWarp ? packing.find_by_warp(tile, first_tile) : packing.find(tile, first_tile);
            tile -= first_tile(sequence);
            job.query_offset = packing.boundary(sequence);
        }
        job.queries = packing.length(sequence);
        job.first_row = tile * C::kRows;
        job.rows = tile < 0 ? 0 : min(job.queries * packed_heads.value - job.first_row, C::kRows);
        if (job.rows > 0 && sequence < packing.count) find_keys(job, sequence);
        return job;
    }

    // Row `row` of the job's tile, or its last if there are fewer.
    INLINE Query query(const Job& job, int row) const {
        int token = job.first_row + min(row, job.rows - 1);
        const int head = job.first_head + packed_heads.split_off(token);
        return {job.batch, head, job.query_offset + token, token + job.keys - job.queries, job.key_offset};
    }

    INLINE Keys visible(const Job& job, int row) const {
        const Keys keys = mask.visible(query(job, row).position);
        return {max(keys.begin, 0), min(keys.end, job.keys)};
    }

    // How many of the job's steps the `count` rows from `first_row` need. They see nothing in the others.
    INLINE int steps_of_rows(const Job& job, int first_row, int count) const {
        return first_row < job.rows ? min(steps_to_last_key(job, first_row + count - 1), job.steps) : 0;
    }

  private:
    INLINE int steps_to_last_key(const Job& job, int row) const {
        return ceil_div(max(visible(job, row).end - job.first_key, 0), kStep);
    }

    INLINE void find_keys(Job& job, int sequence) const {
        if (kv_lengths) {
            const int length = *kv_lengths.at(sequence);
            job.overflowed = length > key_capacity;
            job.keys = job.overflowed ? 0 : max(length, 0);
            job.key_batch = sequence;
        } else {
            job.keys = packing.cu_seqlens ? job.queries : key_capacity;
            job.key_offset = job.query_offset;
            job.key_batch = job.batch;
        }
        job.first_key = visible(job, 0).begin & -kKeyAlignment<typename C::Score>;
        job.steps = steps_to_last_key(job, C::kRows - 1);
        if constexpr (C::kSplit) {
            const int share = splits.quotient(job.steps + splits.value - 1);
            job.first_key += job.split * share * kStep;
            job.steps = clamp(job.steps - job.split * share, 0, share);
        }
    }
};

}  // namespace cuspear::attention
