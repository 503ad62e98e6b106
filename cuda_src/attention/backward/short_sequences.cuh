// All three gradients of sequences with at most 64 keys, in one launch and with no scratch. For 16-bit types.
//
// A team of 1, 2 or 4 warps holds every key of one sequence and head of k. So it finds the softmax afresh,
// and delta = sum(p dp), and reads neither the output nor its lse. In each step a warp first has a strip of
// queries, for p, ds and dq; and then a strip of keys, for dk and dv.
//
// Options: T; kDim, the head dim rounded up to 16; Score; kSharedBytes.
#pragma once
#include "attention/backward/gradient.cuh"
#include "attention/backward/sweep.cuh"
#include "common/group_sum.cuh"
#include "ptx/grid.cuh"

namespace cuspear::attention::backward {

constexpr int kShortWarps = kShortKeys / kStripRows;

// A series is one batch row and head of k.
template <class C>
struct ShortArgs {
    Operands<typename C::T> queries, keys;
    Gradient<typename C::T> dq, dk, dv;
    Packing packing;  // Of the queries, and if they are packed, of the keys too.
    Window window;
    typename C::Score score;
    Divisor group, heads;  // Of q for each head of k; and of k.
    Divisor blocks;        // For each packed sequence, or in all.
    int series, series_per_block;
    int key_count, dim;
    float rate;
};

// The tokens of a sequence.
struct Extent {
    int offset, queries, keys;
    int channels;  // To read: none in the unused tail of a packing, whose gradients are zeros.
};

template <class C, int kWarps>
struct Team {
    using T = typename C::T;
    static constexpr int kDim = C::kDim, kColumns = kWarps * kStripRows, kChannels = ceil_div(kDim, 64) * 64;
    using Products = TensorCoreProducts<SweepProducts<Team>, 1>;
    using Scores = typename Products::Scores;
    using Sums = float[kDim / 2];
    using Operand = SharedTile<T, kColumns, kChannels>;
    using Weights = SharedTile<T, kColumns, kColumns>;
    struct Shared {
        Operand q, dout, k, v;
        Weights p, ds;  // A row for each query.
    };

    const ShortArgs<C>& args;
    const Extent extent;
    const int team = ptx::warp() / kWarps, strip_row = ptx::warp() % kWarps * kStripRows;
    Shared& shared = dynamic_shared<Shared[kShortWarps / kWarps], C::kSharedBytes>()[team];
    int batch, head;

    INLINE void run(int first_series) {
        const int end = min(first_series + args.series_per_block, args.series);
#pragma unroll 1
        for (int series = first_series + team; series < end; series += kShortWarps / kWarps) {
            batch = series;
            head = args.heads.split_off(batch);
            take_series();
        }
    }

  private:
    struct Place {
        int head, token;
        bool exists;
    };
    // The rows of queries run through a group's heads, and then through the tokens.
    INLINE Place query_at(int row) const {
        const int in_group = args.group.split_off(row);
        return {head * args.group.value + in_group, extent.offset + row, row < extent.queries};
    }
    INLINE Place key_at(int row) const { return {head, extent.offset + row, row < extent.keys}; }

    // The same value, but addresses that follow from it are not kept in registers from step to step.
    static INLINE int afresh(int value) { return __shfl_sync(kWholeWarp, value, 0); }

    INLINE void sync() const { ptx::named_sync(1 + team, kWarps * kWarpSize); }

    INLINE void take_series() {
        const auto own_key = [&](int row) { return key_at(strip_row + row); };
        load(shared.k, shared.v, args.keys, own_key);
        Sums dk = {}, dv = {};
#pragma unroll 1
        for (int first = 0; first < extent.queries * args.group.value; first += kColumns) {
            batch = afresh(batch);
            const auto own_query = [&](int row) { return query_at(first + strip_row + row); };
            load(shared.q, shared.dout, args.queries, own_query);
            ptx::commit_copies();
            ptx::wait_for_copies<0>();
            sync();
            share_weights(own_query);
            sync();
            Sums dq = {};
            add_product<false>(dq, shared.ds, shared.k);
            store(args.dq, dq, own_query);
            add_product<true>(dv, shared.p, shared.dout);
            add_product<true>(dk, shared.ds, shared.q);
            sync();
        }
        store(args.dk, dk, own_key);
        store(args.dv, dv, own_key);
    }

    template <class PlaceOf>
    INLINE void share_weights(PlaceOf place_of) {
        const int lane = ptx::fresh_lane();
        Scores p = {}, ds = {};
        Products().scores(p, shared.q, strip_row, shared.k);
        UNROLLED_FOR (int r = 0; r < 2; r++) score(p[0], r, place_of(lane / 4 + 8 * r));
        Softmax<true> softmax;
        softmax.update(p[0], {0.f, 0.f}, args.rate);
        Products().scores(ds, shared.dout, strip_row, shared.v);
        UNROLLED_FOR (int r = 0; r < 2; r++) {
            const float total = softmax.total(r), inverse = total == 0.f ? 0.f : __fdividef(1.f, total);
            float delta = 0.f;
            for_each_in_row(r, [&](int i) { delta = fmaf(p[0][i] *= inverse, ds[0][i], delta); });
            delta = lane_sum<4>(delta);
            for_each_in_row(r, [&](int i) { ds[0][i] = p[0][i] * (ds[0][i] - delta); });
        }
        UNROLLED_FOR (int i = 0; i < kColumns / 2; i += 2) {
            const int row = strip_row + lane / 4 + i / 2 % 2 * 8;
            const int column = lane % 4 * 2 + Side::column_of(i);
            store_run<2>(shared.p.at(row, column), p[0] + i);
            store_run<2>(shared.ds.at(row, column), ds[0] + i);
        }
    }

    template <class Visit>
    static INLINE void for_each_in_row(int r, Visit visit) {
        UNROLLED_FOR (int j = 0; j < kColumns / 4; j++) visit(j / 2 * 4 + 2 * r + j % 2);
    }

    // Turns row r of the dot products into scores. Hidden pairs get -infinity.
    INLINE void score(float (&s)[kColumns / 2], int r, Place query) const {
        const int position = query.token - extent.offset + extent.keys - extent.queries;
        const int first_key = ptx::fresh_lane() % 4 * 2;
        const Keys run = args.window.visible(position);
        const int end = query.exists && extent.channels ? min(run.end, extent.keys) : 0;
        const auto scored = args.score.row({batch, query.head, query.token, position, extent.offset});
        for_each_in_row(r, [&](int i) {
            const int key = first_key + Side::column_of(i);
            if (key < run.begin || key >= end) {
                s[i] = -kInfinity;
            } else if constexpr (!kSame<typename C::Score, PositivelyScaled>) {
                s[i] = scored(s[i], {key, Side::column_of(i)});
            }
        });
    }

    // sums += this warp's strip of the weights, or of their transpose, times the operand.
    template <bool kTransposed>
    INLINE void add_product(Sums& sums, const Weights& weights, const Operand& operand) const {
        const int own = afresh(strip_row);
        UNROLLED_FOR (int slice = 0; slice < kWarps; slice++) {
            u32 a[4], b[4];
            weights.template load_a<kTransposed>(a, own, slice);
            UNROLLED_FOR (int channel = 0; channel < kDim; channel += 16) {
                operand.template load_b<true>(b, channel, slice);
                ptx::mma<T>(sums + channel / 2, a, b[0], b[1]);
                ptx::mma<T>(sums + channel / 2 + 4, a, b[2], b[3]);
            }
        }
    }

    // Starts to copy this warp's strip of two operands. Rows that do not exist become zeros.
    template <class PlaceOf>
    INLINE void load(Operand& scored, Operand& valued, const Operands<T>& from, PlaceOf place_of) const {
        const int lane = ptx::fresh_lane(), first = lane % 8 * Operand::kChunk;
        UNROLLED_FOR (int i = 0; i < kStripRows; i += 4) {
            const int row = lane / 8 + i;
            const Place place = place_of(row);
            const T* sources[] = {from.scored.at(batch, place.head, place.token) + first,
                                  from.valued.at(batch, place.head, place.token) + first};
            const int channels = place.exists ? extent.channels - first : 0;
            UNROLLED_FOR (int panel = 0; panel < kChannels; panel += 64) {
                const int bytes = clamp(channels - panel, 0, Operand::kChunk) * sizeof(T);
                ptx::copy_async<16>(scored.address(strip_row + row, first + panel), sources[0] + panel,
                                    bytes);
                ptx::copy_async<16>(valued.address(strip_row + row, first + panel), sources[1] + panel,
                                    bytes);
            }
        }
    }

    template <class PlaceOf>
    INLINE void store(const Gradient<T>& gradient, const Sums& sums, PlaceOf place_of) const {
        UNROLLED_FOR (int r = 0; r < 2; r++) {
            const Place place = place_of(ptx::fresh_lane() / 4 + 8 * r);
            gradient.store_row(gradient.result.at(batch, place.head, place.token), place.exists, 0, sums, r);
        }
    }
};

template <class C>
__global__ void __launch_bounds__(kShortWarps* kWarpSize,
                                  C::kDim <= 64 && kSame<typename C::Score, PositivelyScaled> ? 3 : 2)
    short_sequences(const __grid_constant__ ShortArgs<C> args) {
    ptx::wait_for_previous_launch();
    int sequence = blockIdx.x;
    const int first_series = args.blocks.split_off(sequence) * args.series_per_block;
    Extent extent = {0, args.packing.tokens, args.key_count, args.dim};
    if (args.packing.cu_seqlens) {
        const int length = args.packing.length(sequence);
        if (length == 0 || length > kShortKeys) return;
        extent = {args.packing.boundary(sequence), length, length,
                  sequence < args.packing.count ? args.dim : 0};
    }
    // The smallest teams that hold the keys and leave no warp idle.
    if (extent.keys <= kStripRows && args.series_per_block >= 4) {
        Team<C, 1>{args, extent}.run(first_series);
    } else if (extent.keys <= 2 * kStripRows && args.series_per_block >= 2) {
        Team<C, 2>{args, extent}.run(first_series);
    } else {
        Team<C, 4>{args, extent}.run(first_series);
    }
}

}  // namespace cuspear::attention::backward
