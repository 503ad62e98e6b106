// The middle of the Phalanx layer, on the slices of its packed projection:
//
//     z = c * swr(sigmoid(a), sigmoid(b) * v) + v
//
// Each `heads_per_group` heads share b and c. Options: as in forward.cuh, without Gate.
#pragma once
#include "common/activation.cuh"
#include "ptx/grid.cuh"
#include "swr/patch.cuh"
#include "swr/scan.cuh"
#include "swr/tile.cuh"

namespace cuspear::swr {

// Each is [batch, token, head or group, channel]; a has one channel.
template <class T>
struct Projections {
    View<T, 4> v, b, c, a;
};

// One thread's share. Steps outside `block.read` must hold zeros.
template <class T, int kChannels>
struct Mixer {
    TokenMajorTile<T, 1> a;
    TokenMajorTile<T, kChannels> v, b, c;  // z replaces c.
    Steps starts = {};

    // `exchange(w)` hands this block's sums on, and returns those of the previous block.
    template <class Exchange>
    INLINE void run(const View<T, 4>& z, const State& state, const Block& block, int head, int channel,
                    int passes, Exchange exchange) {
        const Gates gates(block.read, [&](int t) { return sigmoid(a(t, 0)); }, starts);
        const auto u = [&](int t, int i) { return sigmoid(b(t, i)) * v(t, i); };

        ForwardScan<kChannels> scan;
        scan.resume(state, block, head, channel, passes);
        scan.first_pass(gates, u);
        const auto carry = exchange(scan.w);
        if (block.written.empty()) return;

        scan.second_pass(block, passes, carry, gates, u,
                         [&](int t, int i, float y) { c.set(t, i, fmaf(c(t, i), y, v(t, i))); });
        c.store(place(z, block, head, channel), block.written);
        scan.suspend(state, block, head, channel);
    }
};

template <class C>
struct MixArgs {
    Projections<const typename C::T> projected;
    View<typename C::T, 4> z;
    State state;
    Slots<C> sequences;
    Patches patches;
    int heads_per_group, passes;
};

template <class C>
__global__ void __launch_bounds__(C::kColumns* C::kRows, C::kResident)
    mix(const __grid_constant__ MixArgs<C> args) {
    __shared__ Exchange<C> local_sums;
    ptx::wait_for_previous_launch();
    const Cell<C, false> cell(args.patches, args.sequences);
    const Block& block = cell.block;
    if (cell.is_patch_idle()) return;
    const int group = cell.head / args.heads_per_group;

    Mixer<typename C::T, C::kChannels> mixer;
    mixer.starts = cell.starts();
    mixer.a.load(place(args.projected.a, block, cell.head, 0), block.read);
    mixer.b.load(place(args.projected.b, block, group, cell.channel), block.read);
    mixer.v.load(place(args.projected.v, block, cell.head, cell.channel), block.read);
    mixer.c.load(place(args.projected.c, block, group, cell.channel), block.read.only_if(!cell.is_halo()));
    mixer.run(args.z, args.state, block, cell.head, cell.channel, args.passes, [&](const auto& w) {
        local_sums.publish(w);
        __syncthreads();
        return local_sums.of_row(threadIdx.y - 1);
    });
}

}  // namespace cuspear::swr
