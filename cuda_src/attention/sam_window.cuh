// SAM's attention within windows of kSide x kSide, a block for each window and head, reading qkv in place.
//
//     score = scale q . k + q . rel_pos_h[y - y' + kSide - 1] + q . rel_pos_w[x - x' + kSide - 1]
//
// A key beyond the grid's edge is not masked: its k and v are `padding`. Queries there are left out.
// In shared memory each row of the window takes 16 slots. A thread so meets the same four x' in every row
// and keeps their bias in registers; the spare slots get a bias of -inf.
//
// Options: T, a 16-bit type; kDim, a multiple of 16; kSide, up to 16; kWarps, kSharedBytes.
#pragma once
#include "attention/softmax.cuh"
#include "common/activation.cuh"
#include "common/divisor.cuh"
#include "common/shared_tile.cuh"
#include "ptx/grid.cuh"

namespace cuspear::attention {

template <class C>
struct SamWindowArgs {
    View<typename C::T, 5> out;            // [batch, y, x, head, channel]; all rows are 16-byte aligned.
    View<const typename C::T, 6> qkv;      // [batch, y, x, 3, head, channel]
    View<const typename C::T, 3> padding;  // [3, head, channel]
    View<const typename C::T, 2> rel_pos_h, rel_pos_w;
    Divisor heads, windows_across, windows_down;
    int height, width;
    float scale;
};

template <class C>
struct SamWindow {
    using T = typename C::T;
    static constexpr int kThreads = C::kWarps * kWarpSize, kSlices = C::kDim / 16, kChunks = C::kDim / 8;
    static constexpr int kSlots = 16, kTableRows = 2 * kSlots;
    // Of the window, between updates of the softmax. More would not fit 128 registers, for two blocks an SM.
    static constexpr int kRowsPerStep = C::kDim <= 64 ? 3 : 2;
    static_assert(C::kSide <= kSlots && C::kDim % 16 == 0);

    using Table = SharedTile<T, kTableRows, C::kDim>;
    using Terms = float[16][kSlots + 1];  // [query, y' or x'], padded against bank conflicts.
    struct Shared {
        SharedTile<T, C::kSide * kSlots, C::kDim> k, v;
        Table rel_pos_h, rel_pos_w;
        Terms by_row[C::kWarps], by_column[C::kWarps];
    };

    // A warp's 16 queries. Of these a thread has two; see ptx/mma.cuh.
    struct Queries {
        int y[2], x[2];  // In the window.
        bool exists[2];
        u32 q[kSlices][4];
    };
    struct Sums {
        float by_column[8];  // Laid out as the accumulators for one row of the window.
        Softmax<false> softmax;
        float o[C::kDim / 2] = {};
    };

    const SamWindowArgs<C>& args;
    Shared& shared;
    const int batch, head, top, left;
    const int rows, columns;  // Of the window that lie inside the grid.
    const int warp = ptx::warp();

    static INLINE int lane_row(int r) { return ptx::lane() / 4 + 8 * r; }
    static INLINE int lane_column(int i) { return i / 4 * 8 + ptx::lane() % 4 * 2 + i % 2; }

    INLINE void load_tables() const {
        for (int i = threadIdx.x; i < kTableRows * kChunks; i += kThreads) {
            const int row = i / kChunks, channel = i % kChunks * 8, from = min(row, 2 * C::kSide - 2);
            ptx::copy_async(shared.rel_pos_h.address(row, channel), args.rel_pos_h.at(from) + channel);
            ptx::copy_async(shared.rel_pos_w.address(row, channel), args.rel_pos_w.at(from) + channel);
        }
        ptx::commit_copies();
    }

    INLINE void load_keys_and_values() const {
        for (int i = threadIdx.x; i < kSlots * kChunks * 2; i += kThreads) {
            const int channel = i % kChunks * 8, x = i / kChunks % kSlots, part = 1 + i / (kChunks * kSlots);
            const T* padding = args.padding.at(part, head) + channel;
            const T* token = args.qkv.at(batch, top, left + x, part, head) + channel;
            const auto& tile = part == 1 ? shared.k : shared.v;
            UNROLLED_FOR (int y = 0; y < C::kSide; y++, token += args.qkv.stride[1]) {
                ptx::copy_async<16>(tile.address(y * kSlots + x, channel),
                                    y < rows && x < columns ? token : padding, x < C::kSide ? 16 : 0);
            }
        }
        ptx::commit_copies();
    }

    // Those past the last repeat it.
    INLINE Queries load_queries(int first) const {
        Queries queries;
        UNROLLED_FOR (int r = 0; r < 2; r++) {
            const int index = min(first + lane_row(r), rows * columns - 1);
            const int y = queries.y[r] = index / columns, x = queries.x[r] = index % columns;
            queries.exists[r] = index == first + lane_row(r);
            const T* q = args.qkv.at(batch, top + y, left + x, 0, head) + lane_column(0);
            UNROLLED_FOR (int i = 0; i < 2 * kSlices; i++)
                queries.q[i / 2][i % 2 * 2 + r] = Pack<T, 2>::load(q + 8 * i).words[0];
        }
        return queries;
    }

    // d += q . the 16 rows of `tile` from `first` on.
    template <class Tile>
    static INLINE void add_products(float* d, const Queries& queries, const Tile& tile, int first,
                                    int slice) {
        u32 b[4];
        tile.template load_b<false>(b, first, slice);
        ptx::mma<T>(d, queries.q[slice], b[0], b[1]);
        ptx::mma<T>(d + 4, queries.q[slice], b[2], b[3]);
    }

    // terms[query, j] = q . table[place - j + kSide - 1] / scale
    INLINE void make_terms(Terms& terms, const Queries& queries, const Table& table,
                           const int (&place)[2]) const {
        float d[kTableRows / 2] = {};
        UNROLLED_FOR (int slice = 0; slice < kSlices; slice++) {
            UNROLLED_FOR (int row = 0; row < kTableRows; row += 16)
                add_products(d + row / 2, queries, table, row, slice);
        }
        const float inverse_scale = ptx::reciprocal(args.scale);
        UNROLLED_FOR (int i = 0; i < kTableRows / 2; i++) {
            const int r = i / 2 % 2, j = place[r] + C::kSide - 1 - lane_column(i);
            if (u32(j) < C::kSide) terms[lane_row(r)][j] = d[i] * inverse_scale;
        }
    }

    template <int kRows>
    INLINE void attend_to_rows(Sums& sums, const Queries& queries, int first) const {
        const Terms& by_row = shared.by_row[warp];
        float s[8 * kRows];
        UNROLLED_FOR (int i = 0; i < 8 * kRows; i++)
            s[i] = by_row[lane_row(i / 2 % 2)][first + i / 8] + sums.by_column[i % 8];
        UNROLLED_FOR (int slice = 0; slice < kSlices; slice++) {
            UNROLLED_FOR (int y = 0; y < kRows; y++)
                add_products(s + 8 * y, queries, shared.k, (first + y) * kSlots, slice);
        }
        sums.softmax.update(s, {-0.f, -0.f}, args.scale * kLog2E);
        sums.softmax.rescale_earlier(sums.o);
        UNROLLED_FOR (int y = 0; y < kRows; y++) {
            u32 weights[4], b[4];
            ptx::round_fragment<T>(weights, s + 8 * y);
            UNROLLED_FOR (int channel = 0; channel < C::kDim; channel += 16) {
                shared.v.template load_b<true>(b, channel, first + y);
                ptx::mma<T>(sums.o + channel / 2, weights, b[0], b[1]);
                ptx::mma<T>(sums.o + channel / 2 + 4, weights, b[2], b[3]);
            }
        }
    }

    INLINE void make_bias(const Queries& queries) const {
        __syncwarp();
        make_terms(shared.by_row[warp], queries, shared.rel_pos_h, queries.y);
        make_terms(shared.by_column[warp], queries, shared.rel_pos_w, queries.x);
        __syncwarp();
    }

    INLINE void attend(const Queries& queries) const {
        Sums sums;
        UNROLLED_FOR (int i = 0; i < 8; i++) {
            const int x = lane_column(i);
            sums.by_column[i] = x < C::kSide ? shared.by_column[warp][lane_row(i / 2 % 2)][x] : -kInfinity;
        }
        constexpr int kLeftOver = C::kSide % kRowsPerStep;
#pragma unroll 1
        for (int y = 0; y < C::kSide - kLeftOver; y += kRowsPerStep)
            attend_to_rows<kRowsPerStep>(sums, queries, y);
        if constexpr (kLeftOver > 0) attend_to_rows<kLeftOver>(sums, queries, C::kSide - kLeftOver);

        UNROLLED_FOR (int r = 0; r < 2; r++) {
            const float factor = ptx::reciprocal(sums.softmax.total(r));
            T* out = args.out.at(batch, top + queries.y[r], left + queries.x[r], head) + lane_column(0);
            UNROLLED_FOR (int channel = 0; channel < C::kDim; channel += 8) {
                const float* o = sums.o + channel / 2 + 2 * r;
                const float pair[] = {o[0] * factor, o[1] * factor};
                if (queries.exists[r]) store_run<2>(out + channel, pair);
            }
        }
    }

    INLINE void run() const {
        int first = 16 * warp;
        load_tables();
        Queries queries = load_queries(first);
        load_keys_and_values();
        ptx::wait_for_copies<1>();
        __syncthreads();
        make_bias(queries);  // While the keys and values arrive.
        ptx::wait_for_copies<0>();
        __syncthreads();
#pragma unroll 1
        while (first < rows * columns) {
            attend(queries);
            first += 16 * C::kWarps;
            if (first >= rows * columns) break;
            queries = load_queries(first);
            make_bias(queries);
        }
    }
};

template <class C>
__global__ void __launch_bounds__(SamWindow<C>::kThreads, 2)
    sam_window(const __grid_constant__ SamWindowArgs<C> args) {
    using Block = SamWindow<C>;
    int batch = blockIdx.x;
    const int head = args.heads.split_off(batch);
    const int left = args.windows_across.split_off(batch) * C::kSide;
    const int top = args.windows_down.split_off(batch) * C::kSide;
    const int rows = min(args.height - top, C::kSide), columns = min(args.width - left, C::kSide);
    auto& shared = dynamic_shared<typename Block::Shared, C::kSharedBytes>();
    ptx::wait_for_previous_launch();
    Block{args, shared, batch, head, top, left, rows, columns}.run();
}

}  // namespace cuspear::attention
