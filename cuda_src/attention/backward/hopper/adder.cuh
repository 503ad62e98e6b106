// The warp that takes one consumer's parts of dq to global memory.
//
// With `is_ordered`, a tile of queries gets its parts in the order of the keys, so the bits repeat. The first
// job stores its part, the others add theirs, and the last fetches the sums for its consumer to finish. A job
// waits only for the one with the tile of keys before its own, in the Side's direction. That one has an
// earlier ticket, so it is running or done: however few blocks are resident, none waits for ever. Every
// ticket ends with kAllAdded, so malformed cu_seqlens cannot hang it either. The plan's schedule makes waits
// rare.
//
// Jobs that start together still set off one after another. Where that would take long, the tiles of keys are
// dealt among several chains, each with a copy of the sums, and finish.cuh adds the copies.
//
// Without `is_ordered`, every part is added as it comes, between a launch that clears the sums and one that
// rounds them.
#pragma once
#include "attention/backward/hopper/block.cuh"
#include "ptx/bulk.cuh"
#include "ptx/flag.cuh"
#include "ptx/reduce.cuh"

namespace cuspear::attention::backward {

template <class C>
struct Adder {
    using Block = HopperBlock<C>;
    const HopperArgs<C>& args;
    Block& block;
    const int consumer;
    u32 parity = 0;  // Of the one lane that does the work.

    INLINE void run() {
        block.for_each_ticket(args.jobs, [&](const Ticket& job) {
            if (ptx::elect_one()) add_steps(job);
            __syncwarp();
        });
    }

  private:
    static constexpr int kStripFloats = kStripRows * C::kDim;

    // One step's strips of the sums.
    struct Strips {
        float* first;
        int count;
    };
    INLINE Strips strips_of(const Ticket& job, int number) const {
        const Step step = args.side.template step<Block::kQueries>(job, number);
        const int first_query = step.first_column + Block::first_dq_query(consumer);
        return {args.dq.strip_sums(job, step.head, job.chain, first_query) +
                    Block::first_dq_channel(consumer) * kStripRows,
                clamp(ceil_div(job.columns - first_query, kStripRows), 0, 4)};
    }

    INLINE int strip_bytes() const {
        return min(C::kDim - Block::first_dq_channel(consumer), Block::kDqChannels) * kStripRows *
               sizeof(float);
    }

    // Calls copy(global, shared).
    template <class Copy>
    INLINE void for_each_strip(Strips strips, Copy copy) const {
        UNROLLED_FOR (int i = 0; i < 4; i++) {
            if (i < strips.count) copy(strips.first + i * kStripFloats, block.dq[4 * consumer + i]);
        }
    }

    // First the steps whose parts go to the sums, then those that the consumer finishes.
    INLINE void add_steps(const Ticket& ticket) {
        const Ticket job = ticket;
        u32* const progress = progress_of(args, job.number) + consumer;
        const u32* const earlier_progress = progress_of(args, job.earlier_number) + consumer;
        u32 seen = job.earlier_number >= 0 ? 0 : kAllAdded;
        const auto wait_for_turn = [&](int number) {
            if (number >= job.inherits_below || seen >= ~u32(number)) return;
            seen = ptx::wait_for_count(earlier_progress, ~u32(number));
            ptx::fence_global_for_async();
        };
        ptx::Barrier &lent = block.dq_lent[consumer], &returned = block.dq_returned[consumer];
        const int splits = args.side.splits.value, last_added = max(job.bottom_step, job.finishes_below);

        int number = job.top_step;
        if (number >= last_added) lent.arrive();
#pragma unroll 1
        for (; number >= last_added; number -= splits, parity ^= 1) {
            const Strips strips = strips_of(job, number);
            wait_for_turn(number);
            returned.wait(parity);
            if (number < job.inherits_below) {
                for_each_strip(strips,
                               [&](float* sums, float* part) { ptx::bulk_add(sums, part, strip_bytes()); });
            } else {
                for_each_strip(strips,
                               [&](float* sums, float* part) { ptx::bulk_store(sums, part, strip_bytes()); });
            }
            ptx::commit_stores();
            ptx::tma_store_wait<0>();
            const bool adds_more = number - splits >= last_added;
            if (adds_more) lent.arrive();
            // A release takes half a step's time, and keeps L2 busy.
            const bool can_wait =
                adds_more && !args.reports_every_step && args.side.splits.quotient(number) % 2;
            if (args.is_ordered && !can_wait) {
                ptx::wait_until_stored();
                ptx::fence_global_for_async();
                ptx::publish_count(progress, adds_more ? ~u32(number) : kAllAdded);
            }
        }
        if (job.top_step < last_added) ptx::publish_count(progress, kAllAdded);
#pragma unroll 1
        for (; number >= job.bottom_step; number -= splits, parity ^= 1) {
            Strips strips = strips_of(job, number);
            if (number >= job.inherits_below) strips.count = 0;
            wait_for_turn(number);
            lent.arrive_expecting(strips.count * strip_bytes());
            for_each_strip(
                strips, [&](float* sums, float* part) { ptx::bulk_load(part, sums, strip_bytes(), lent); });
            returned.wait(parity);
        }
    }
};

}  // namespace cuspear::attention::backward
