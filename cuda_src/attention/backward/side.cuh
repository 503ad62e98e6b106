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

// Of one query: p = 2^(rate (score - peak) + offset). The peak is 0 where offset alone is accurate enough.
struct alignas(16) Statistics {
    float offset, delta, peak, unused;

    INLINE float weight(float score, float rate) const {
        return ptx::exp2(fmaf(__fsub_rn(score, peak), rate, offset));
    }
};

// Rows and columns count from the first of their sequence.
struct Job {
    int batch, head;
    int offset;         // The sequence's first token.
    int rows, columns;  // Of the sequence.
    int first_row;
    int first_column, steps;
    int first_strip;  // Of the sequence, when each is padded to whole strips.

    INLINE bool exists() const { return 0 <= first_row && first_row < rows; }
};

struct Side {
    Packing packing;  // Of the rows, and if they are packed, of the columns too.
    Window window;
    Divisor heads;
    int columns;  // Of a batch row.

    // `tile` numbers the row tiles of one head; `rest` numbers heads, then batch rows.
    template <int kRows, int kColumns>
    INLINE Job job(int tile, int rest) const {
        Job job = {};
        job.head = heads.split_off(rest);
        job.batch = rest;
        job.rows = packing.tokens;
        job.columns = columns;
        if (packing.cu_seqlens) {
            const auto first_tile = [&](int n) { return packing.boundary(n) / kRows + n; };
            const int sequence = packing.find(tile, first_tile);
            tile -= first_tile(sequence);
            job.offset = packing.boundary(sequence);
            job.rows = packing.length(sequence);
            job.columns = sequence < packing.count ? job.rows : 0;
            job.first_strip = job.offset / kStripRows + sequence;
        }
        job.first_row = tile * kRows;
        if (!job.exists()) return job;
        job.first_column = visible(job, job.first_row).begin / kStripRows * kStripRows;
        const int end = visible(job, min(job.first_row + kRows, job.rows) - 1).end;
        job.steps = ceil_div(max(end - job.first_column, 0), kColumns);
        return job;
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

// Writes factor * sums, a warp's strip of accumulators, to [batch, head, token, channel]. `dim` and the
// alignment of the rows are multiples of 4.
template <class T, int N>
INLINE void store_strip(const View<T, 4>& out, const Job& job, int first_row, int dim, const float (&sums)[N],
                        float factor) {
    const int quarter = ptx::lane() % 4;
    UNROLLED_FOR (int r = 0; r < 2; r++) {
        const int row = first_row + ptx::lane() / 4 + 8 * r, channels = row < job.rows ? dim : 0;
        T* target = out.at(job.batch, job.head, job.offset + row);
        UNROLLED_FOR (int first = 0; first < 2 * N; first += 16) {
            const float* d = sums + first / 2 + 2 * r;
            const float low[] = {d[0] * factor, d[1] * factor}, high[] = {d[4] * factor, d[5] * factor};
            if constexpr (kIsHalf<T>) {
                // Neighbouring lanes swap a pair, so that a quad writes a whole sector of 32 bytes.
                const u32 pairs[] = {ptx::pack_pair<T>(low[0], low[1]), ptx::pack_pair<T>(high[0], high[1])};
                const bool is_odd = quarter % 2;
                const u32 received = __shfl_xor_sync(kWholeWarp, is_odd ? pairs[0] : pairs[1], 1);
                const Pack<T, 4> four = {{is_odd ? received : pairs[0], is_odd ? pairs[1] : received}};
                const int at = first + is_odd * 8 + quarter / 2 * 4;
                if (at < channels) four.store(target + at);
            } else {
                const int at = first + 2 * quarter;
                if (at < channels) store_run<2>(target + at, low);
                if (at + 8 < channels) store_run<2>(target + at + 8, high);
            }
        }
    }
}

}  // namespace cuspear::attention::backward
