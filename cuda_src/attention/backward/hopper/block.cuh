// What the warps of a block of hopper.cuh have in common: its arguments, its tile and its shared memory.
#pragma once
#include "attention/backward/gradient.cuh"
#include "common/ring.cuh"
#include "common/shared_tile.cuh"

namespace cuspear::attention::backward {

template <class C>
struct HopperArgs {
    TensorMap q, k, v, dout;  // [batch, head, token, channel]
    Gradient<typename C::T> dq, dk, dv;
    View<const float, 4> statistics;
    View<u32, 1> counters;  // Zeros: one for the tickets, then each job's progress for each consumer.
    Side side;
    typename C::Score score;
    Divisor chains;  // Of ordered additions to dq, each with a copy of the sums: see adder.cuh.
    int jobs, is_ordered;
    int reports_every_step;  // Of its progress, and not every other.
    float rate;
};

constexpr int kLargestInt = 0x7fffffff;

// A job's progress is ~n once it has added step n to dq, and so rises as it goes. Each consumer has its own.
constexpr u32 kAllAdded = ~0u;

template <class C>
INLINE u32* progress_of(const HopperArgs<C>& args, int job) {
    return args.counters.data + 1 + 2 * job;
}

// A job with its place among those that add to the same dq: see adder.cuh.
struct Ticket : Job {
    int number;  // From `jobs` on, there is no more work.
    int chain;
    int earlier_number;  // Of the job before it in its chain, or negative.
    int inherits_below;  // The steps below this one find sums that earlier keys have begun.
    int finishes_below;  // No later keys meet the steps below this one.
};

template <class C>
struct HopperBlock {
    using T = typename C::T;
    static constexpr int kChannels = ceil_div(C::kDim, 64) * 64, kKeys = 128,
                         kQueries = 2 * 64 * 64 / kChannels;
    static constexpr int kConsumers = 2, kConsumerWarps = 4 * kConsumers;
    static constexpr int kDqChannels = C::kDim < 64 ? C::kDim : 64;  // Of each consumer.
    static_assert(kChannels <= 128);

    // The consumers halve dq by its queries or by its channels, whichever number 128.
    static INLINE int first_dq_query(int consumer) { return kQueries == 128 ? 64 * consumer : 0; }
    static INLINE int first_dq_channel(int consumer) { return kQueries == 128 ? 0 : 64 * consumer; }

    struct StepStatistics {
        alignas(16) float offset[kQueries], delta[kQueries];
        const Statistics* peaks;  // The step's queries in global memory, or null if every peak is 0.
        Step step;

        // A quad's lane finds the values for its columns of 16 queries in one float4.
        static INLINE int place(int query) {
            return query / 16 * 16 + query % 8 / 2 * 4 + query % 16 / 8 * 2 + query % 2;
        }
    };
    using TicketRing = ThreadRing<3>;
    using KeyRing = Ring<1>;
    using QueryRing = Ring<C::kStages>;
    using PairRing = Ring<2>;

    SharedTile<T, kKeys, kChannels> k, v;
    SharedTile<T, kQueries, kChannels> q[C::kStages], dout[C::kStages];
    SharedTile<T, kKeys, kQueries> ds[2];
    alignas(128) float dq[kConsumerWarps][kStripRows * kDqChannels];
    StepStatistics statistics[2];
    Ticket tickets[3];
    TicketRing ticket_ring;  // The query loader fills it for all other warps.
    KeyRing key_ring;
    QueryRing query_ring;
    ThreadRing<2> statistics_ring;
    PairRing ds_ring;                          // Every consumer warp arrives at both of its barriers.
    ptx::Barrier dq_lent[kConsumers];          // The adder arrives, and any sums that it fetches land.
    ptx::Barrier dq_returned[kConsumers];      // Each thread of the consumer arrives.
    ptx::Barrier ragged_keys, ragged_queries;  // A loader arrives, and tiles land that it must clean.

    // By one warp.
    INLINE void init_barriers() {
        if (ptx::lane() < 2) {
            (ptx::lane() ? ragged_keys : ragged_queries).init(1);
            dq_lent[ptx::lane()].init(1);
            dq_returned[ptx::lane()].init(ptx::kWarpgroupSize);
        }
        ticket_ring.init(kConsumerWarps + kConsumers + 1);
        key_ring.init(kConsumerWarps);
        query_ring.init(kConsumerWarps);
        statistics_ring.init(kConsumerWarps);
        ds_ring.init(kConsumerWarps, kConsumerWarps);
    }

    // For each whole warp but the query loader. The ticket stays in shared memory, which spares registers.
    template <class Visit>
    INLINE void for_each_ticket(int jobs, Visit visit) {
        for (typename TicketRing::Cursor at;; at.next()) {
            ticket_ring.wait_until_full(at);
            if (__shfl_sync(kWholeWarp, tickets[at.stage].number, 0) >= jobs) return;
            visit(tickets[at.stage]);
            ticket_ring.release(at.stage);
        }
    }
};

}  // namespace cuspear::attention::backward
