// The gradients of attention, from the weights p, which are recomputed, and delta = sum(dout * out):
//
//     dv = p' dout      ds = p (dout v' - delta)      dq = scale ds k      dk = scale ds' q
//
// A job holds a tile of rows and walks along the columns that they meet. On the query side, rows are queries
// and columns are keys. On the key side it is the other way round, and the window is reversed.
#pragma once
#include "attention/masks.cuh"
#include "attention/scores.cuh"
#include "common/divisor.cuh"
#include "common/packing.cuh"
#include "ptx/math.cuh"

namespace cuspear::attention::backward {

constexpr int kStripRows = 16;
constexpr int kShortKeys = 64;     // The most that short_sequences.cuh takes.
constexpr int kCountedRows = 128;  // Of the tiles that count_tiles.cuh counts.

// Of one query: p = 2^(rate (score - peak) + offset). The peak is 0 where offset alone is accurate enough.
struct alignas(16) Statistics {
    float offset, delta, peak, unused;
};

// Rows and columns count from the first of their sequence. Step n covers tile n / group of the columns, for
// head n % group. A job takes every `splits`-th of the steps that its rows meet, from the top down.
struct Job {
    int batch, head, split;
    int offset;         // The sequence's first token.
    int rows, columns;  // Of the sequence.
    int first_row;
    int top_step, bottom_step;
    int first_strip;  // Of the sequence, when each is padded to whole strips.

    INLINE bool exists() const { return 0 <= first_row && first_row < rows; }
    INLINE bool has_steps() const { return top_step >= bottom_step; }
};

struct Step {
    int head;  // On the key side, of the queries. On the query side, the job's own.
    int first_column;
};

// A series is the jobs of one batch row, head and split. Jobs are numbered in bands of a few series, whose
// operands share L2, and within a band tile by tile, so that its long jobs come before its short ones.
struct Side {
    Packing packing;  // Of the rows, and if they are packed, of the columns too.
    // Optional: the counted tiles before each packed sequence. Short ones then get no jobs, and `tiles` is
    // only a bound.
    View<const int, 1> first_tiles;
    Window window;
    int columns;    // Of a batch row.
    Divisor group;  // The heads of columns that each head of rows meets.
    Divisor band, tiles, splits, heads;
    int series;
    // 1; or -1 for a mirror image, in which the tiles of rows count from the last and those of columns
    // from `column_origin`, which is otherwise 0.
    int direction, column_origin;

    // Of a series.
    template <int kRows>
    INLINE int tile_count() const {
        return first_tiles ? first_tiles.data[packing.count + 1] * (kCountedRows / kRows) : tiles.value;
    }

    // By a whole warp.
    template <int kRows, int kColumns>
    INLINE Job job(int number) const {
        const int in_band = band.split_off(number);
        const int count = tile_count<kRows>();
        if (count == 0) return {};
        const int bands = first_tiles ? u32(number) / count : tiles.quotient(number);
        int tile = number - bands * count, rest = bands * band.value + in_band;
        if (direction < 0) tile = count - 1 - tile;
        Job job = {};
        job.rows = rest < series ? packing.tokens : 0;
        job.columns = columns;
        job.split = splits.split_off(rest);
        job.head = heads.split_off(rest);
        job.batch = rest;
        if (packing.cu_seqlens && job.rows) {
            const auto first_tile = [&](int n) {
                return first_tiles ? first_tiles.data[n] * (kCountedRows / kRows)
                                   : packing.boundary(n) / kRows + n;
            };
            const int sequence = packing.find_by_warp(tile, first_tile);
            tile -= first_tile(sequence);
            job.offset = packing.boundary(sequence);
            job.rows = packing.length(sequence);
            job.columns = sequence < packing.count ? job.rows : 0;
            job.first_strip = job.offset / kStripRows + (first_tiles ? job.offset / kShortKeys : sequence);
        }
        job.first_row = tile * kRows;
        if (!job.exists()) return job;
        const Keys met = steps_met<kRows, kColumns>(job, job.first_row);
        job.top_step =
            job.split + (splits.quotient(met.end - job.split + splits.value - 1) - 1) * splits.value;
        job.bottom_step = met.begin;
        return job;
    }

    // The steps that a tile of the job's sequence meets.
    template <int kRows, int kColumns>
    INLINE Keys steps_met(const Job& job, int first_row) const {
        const int begin = visible(job, first_row).begin / kColumns;
        const int end = ceil_div(max(visible(job, min(first_row + kRows, job.rows) - 1).end, 0), kColumns);
        if (direction > 0) return {begin * group.value, end * group.value};
        return {(column_origin + 1 - end) * group.value, (column_origin + 1 - begin) * group.value};
    }

    template <int kColumns>
    INLINE Step step(const Job& job, int number) const {
        const int in_group = group.split_off(number);
        return {job.head * group.value + in_group, (column_origin + direction * number) * kColumns};
    }

    // The columns that a row meets: none, if it lies beyond its sequence.
    INLINE Keys visible(const Job& job, int row) const {
        const Keys run = window.visible(row + job.columns - job.rows);
        return {max(run.begin, 0), row < job.rows ? min(run.end, job.columns) : 0};
    }

    // Those that all of a strip's rows meet.
    INLINE Keys visible_to_strip(const Job& job, int first_row) const {
        const Keys last = visible(job, first_row + kStripRows - 1);
        return {last.begin, min(visible(job, first_row).end, last.end)};
    }

    // Sets the entries of a strip to `hidden` where its rows do not meet the columns.
    template <int N>
    INLINE void hide(float (&s)[N], const Job& job, int first_row, int first_column, float hidden) const {
        const int my_column = first_column + ptx::lane() % 4 * 2;
        UNROLLED_FOR (int r = 0; r < 2; r++) {
            const Keys run = visible(job, first_row + ptx::lane() / 4 + 8 * r);
            const int begin = run.begin - my_column, end = run.end - my_column;
            UNROLLED_FOR (int i = 0; i < N; i++) {
                if (i / 2 % 2 == r && (column_of(i) < begin || column_of(i) >= end)) s[i] = hidden;
            }
        }
    }

    // Of accumulator i, less this lane's 2 (lane % 4).
    static INLINE constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }
};

}  // namespace cuspear::attention::backward
