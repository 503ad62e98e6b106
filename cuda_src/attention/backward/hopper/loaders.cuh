// The two loading warps of hopper.cuh. One draws tickets and loads q and dout; the other loads k, v and the
// statistics.
#pragma once
#include "attention/backward/hopper/block.cuh"
#include "ptx/flag.cuh"
#include "ptx/tma.cuh"

namespace cuspear::attention::backward {

// One warp's loads of two tiles at a time. Rows of another sequence may hold NaN, so they are cleared.
template <class AnyRing>
struct PairLoader {
    AnyRing& ring;
    ptx::Barrier& ragged;
    const TensorMap &first_map, &second_map;
    const Packing& packing;
    typename AnyRing::Cursor at;
    u32 ragged_parity = 0;

    template <class T, int kRows, int kChannels>
    INLINE void load(SharedTile<T, kRows, kChannels>& first, SharedTile<T, kRows, kChannels>& second,
                     ptx::Corner corner, int own_rows) {
        const bool is_ragged = packing.cu_seqlens && own_rows < kRows;
        ptx::Barrier& landed = is_ragged ? ragged : ring.full[at.stage];
        ring.wait_until_empty(at);
        if (ptx::elect_one()) {
            landed.arrive_expecting(sizeof(first) + sizeof(second));
            UNROLLED_FOR (int panel = 0; panel < kChannels / 64; panel++, corner.column += 64) {
                ptx::tma_load(first.box(panel), first_map, corner, landed);
                ptx::tma_load(second.box(panel), second_map, corner, landed);
            }
        }
        __syncwarp();
        if (is_ragged) {
            landed.wait(ragged_parity);
            ragged_parity ^= 1;
            first.clear_rows_from(own_rows);
            second.clear_rows_from(own_rows);
            ptx::fence_shared_for_async();
            ring.publish(at);
        }
        at.next();
    }
};

template <class C>
INLINE Ticket draw_ticket(const HopperArgs<C>& args) {
    constexpr int kKeys = HopperBlock<C>::kKeys, kQueries = HopperBlock<C>::kQueries;
    const Side& side = args.side;
    const int jobs = side.tiles.quotient(args.jobs) * side.tile_count<kKeys>();
    const int number = __shfl_sync(kWholeWarp, ptx::lane() == 0 ? atomicAdd(args.counters.data, 1) : 0, 0);
    Ticket ticket = {{}, number < jobs ? number : args.jobs, 0, -1, kLargestInt, 0};
    if (number < jobs) static_cast<Job&>(ticket) = side.job<kKeys, kQueries>(number);
    if (args.is_ordered && ticket.exists()) {
        const auto met = [&](int first_key) { return side.steps_met<kKeys, kQueries>(ticket, first_key); };
        const auto exists = [&](int first_key) { return 0 <= first_key && first_key < ticket.rows; };
        const int link = side.direction * args.chains.value * kKeys;
        const int earlier = ticket.first_row - link, later = ticket.first_row + link;
        int tile = ticket.first_row / kKeys;
        ticket.chain = args.chains.split_off(tile);
        ticket.earlier_number = number - args.chains.value * side.band.value;
        ticket.inherits_below = exists(earlier) ? met(earlier).end : 0;
        if (args.chains.value == 1) ticket.finishes_below = exists(later) ? met(later).begin : kLargestInt;
    }
    return ticket;
}

// A ticket is drawn only when the last one's loads are under way, so that jobs start in the order of theirs.
template <class C>
INLINE void load_queries(const HopperArgs<C>& args, HopperBlock<C>& block) {
    using Block = HopperBlock<C>;
    PairLoader<typename Block::QueryRing> loader = {block.query_ring, block.ragged_queries, args.q, args.dout,
                                                    args.side.packing};
    for (typename Block::TicketRing::Cursor at;;) {
        block.ticket_ring.wait_until_empty(at);
        const Ticket job = draw_ticket(args);
        if (job.number < args.jobs && !job.exists()) {
            if (ptx::lane() < Block::kConsumers)
                ptx::publish_count(progress_of(args, job.number) + ptx::lane(), kAllAdded);
            continue;
        }
        if (ptx::lane() == 0) block.tickets[at.stage] = job;
        block.ticket_ring.publish(at);
        at.next();
        if (job.number >= args.jobs) return;
#pragma unroll 1
        for (int number = job.top_step; number >= job.bottom_step; number -= args.side.splits.value) {
            const Step step = args.side.template step<Block::kQueries>(job, number);
            loader.load(block.q[loader.at.stage], block.dout[loader.at.stage],
                        {job.batch, step.head, job.offset + step.first_column, 0},
                        job.columns - step.first_column);
        }
    }
}

template <class C>
INLINE void load_statistics(const HopperArgs<C>& args, HopperBlock<C>& block, const Job& job, Step step,
                            ThreadRing<2>::Cursor at) {
    constexpr int kEach = HopperBlock<C>::kQueries / kWarpSize;
    const auto* source = reinterpret_cast<const Statistics*>(
        args.statistics.at(job.batch, step.head, job.offset + step.first_column));
    Statistics queries[kEach];
    UNROLLED_FOR (int i = 0; i < kEach; i++)
        queries[i] = source[min(i * kWarpSize + ptx::lane(), job.columns - 1 - step.first_column)];
    block.statistics_ring.wait_until_empty(at);
    auto& target = block.statistics[at.stage];
    bool has_peaks = false;
    UNROLLED_FOR (int i = 0; i < kEach; i++) {
        const int place = i * kWarpSize + target.place(ptx::lane());
        target.offset[place] = queries[i].offset;
        target.delta[place] = queries[i].delta;
        has_peaks |= queries[i].peak != 0.f;
    }
    has_peaks = __any_sync(kWholeWarp, has_peaks);
    if (ptx::lane() == 0) {
        target.peaks = has_peaks ? source : nullptr;
        target.step = step;
    }
    block.statistics_ring.publish(at);
}

// A job's keys must wait for the job before to end, and its first statistics need not.
template <class C>
INLINE void load_keys_and_statistics(const HopperArgs<C>& args, HopperBlock<C>& block) {
    using Block = HopperBlock<C>;
    PairLoader<typename Block::KeyRing> loader = {block.key_ring, block.ragged_keys, args.k, args.v,
                                                  args.side.packing};
    ThreadRing<2>::Cursor at;
    block.for_each_ticket(args.jobs, [&](const Job& job) {
#pragma unroll 1
        for (int number = job.top_step; number >= job.bottom_step;
             number -= args.side.splits.value, at.next()) {
            load_statistics(args, block, job, args.side.template step<Block::kQueries>(job, number), at);
            if (number == job.top_step)
                loader.load(block.k, block.v, {job.batch, job.head, job.offset + job.first_row, 0},
                            job.rows - job.first_row);
        }
    });
}

}  // namespace cuspear::attention::backward
