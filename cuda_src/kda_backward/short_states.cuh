// What S and X add to the pullback of a short sequence; see short_gradients.cuh.
//
// The states outweigh all else, so each is read once. They pass through shared memory in strips of 32
// columns, where a warp has the rows of its own channels. A lane takes a column of those for Kp S and Kr X.
// Once the strip's U and B are known it takes a row, for the StateProducts and for the gradient of S,
//
//     e(15, -1) X + Qp' Y + Kp' B
//
// Options: kStateRun, the neighbouring columns of a state that one access moves; kSharedBytes; kMost.
#pragma once
#include "common/shared_tile.cuh"
#include "kda_backward/channel.cuh"

namespace cuspear::kda {

// One value column of U, Y and B.
template <int kTokens>
struct ColumnTerms {
    float u[kTokens] = {}, y[kTokens] = {}, b[kTokens] = {};
};

template <class C>
struct StripsShared {
    static constexpr int kKeys = C::kPaddedKeys;
    using Row = Floats[kWarpSize / 4 + 1];  // Of a strip. The padding spares bank conflicts.

    Row entry[kKeys], exit[kKeys];                                        // S; X, and then the gradient of S.
    Floats keys[C::kMost / 4][kKeys], written_keys[C::kMost / 4][kKeys];  // Kp and Kr, by fours of tokens.
    float2 reads[kKeys / kWarpSize][C::kMost][kWarpSize];  // Each warp's part of Kp S and Kr X.
    Row u[C::kMost], y[C::kMost], b[C::kMost];
};

template <class C, int kTokens>
struct StateStrips {
    using Shared = StripsShared<C>;
    using Row = typename Shared::Row;
    static constexpr int kRun = C::kStateRun, kAcross = kWarpSize / kRun, kWarps = Channel<C>::kWarps;

    const GradientArgs<C>& args;
    int sequence, head, length;
    Shared& shared = dynamic_shared<Shared, C::kSharedBytes>();
    float queries[kTokens], keys[kTokens], decay;  // This thread's channel of Qp, Kp and e(15, -1).
    StateProducts products = {};

    // Starts to fetch the strip from column `first` on.
    INLINE void request(int first) const {
        const auto fetch = [&](const View<const float, 4>& state, Row* rows) {
            for_runs(state, rows, first, [&](const float* source, float* target, bool exists) {
                ptx::copy_async_or_zero<sizeof(float) * kRun>(ptx::shared_address(target), source, exists);
            });
        };
        fetch(args.states.entry, shared.entry);
        fetch(args.states.dfinal, shared.exit);
        ptx::commit_copies();
    }

    INLINE void weigh(const Channel<C, kTokens>& channel) {
        float written[kTokens], after = decay = 1.f;
        UNROLLED_FOR (int t = 0; t < kTokens; t++) {
            const int j = kTokens - 1 - t;
            decay *= channel.decay_at(t);
            queries[t] = convert<float>(channel.raw_q[t]) * decay;
            keys[t] = convert<float>(channel.raw_k[t]) * decay;
            written[j] = convert<float>(channel.raw_k[j]) * after;
            after *= channel.decay_at(j);
        }
        UNROLLED_FOR (int t = 0; t < kTokens; t += 4) {
            store_run<4>(shared.keys[t / 4][threadIdx.x].values, keys + t);
            store_run<4>(shared.written_keys[t / 4][threadIdx.x].values, written + t);
        }
    }

    // Takes the requested strip. One warp calls solve(terms), a lane for each column, with Kp S in the place
    // of U and Kr X in that of B. By the whole block.
    template <class Solve>
    INLINE void take(int first, TokenProducts& tokens, Solve solve) {
        ptx::wait_for_copies<0>();
        __syncwarp();
        read_by_keys();
        __syncthreads();
        if (solves(first)) {
            ColumnTerms<kTokens> terms;
            UNROLLED_FOR (int t = 0; t < kTokens; t++) {
                UNROLLED_FOR (const auto& warp : shared.reads)
                    terms.u[t] += warp[t][ptx::lane()].x, terms.b[t] += warp[t][ptx::lane()].y;
            }
            solve(terms);
            UNROLLED_FOR (int t = 0; t < kTokens; t++) {
                element(shared.u[t], ptx::lane()) = terms.u[t];
                element(shared.y[t], ptx::lane()) = terms.y[t];
                element(shared.b[t], ptx::lane()) = terms.b[t];
            }
        }
        __syncthreads();
        take_my_row();
        __syncwarp();
        for_runs(args.states.dentry, shared.exit, first, [](float* target, const float* source, bool exists) {
            if (exists) Pack<float, kRun>::load(source).store(target);
        });
        __syncwarp();
        if (first + kWarpSize < args.value_dim) request(first + kWarpSize);
        add_token_products(tokens, first == 0);
    }

    // The warps take turns.
    static INLINE bool solves(int first) { return first / kWarpSize % kWarps == my_warp(); }

  private:
    static INLINE int my_warp() { return threadIdx.x / kWarpSize; }
    static INLINE float& element(Row& row, int column) { return row[column / 4].values[column % 4]; }

    // Calls visit(its place in `state`, its place in `rows`, whether it exists) for each of this lane's runs.
    template <class Float, class Visit>
    INLINE void for_runs(const View<Float, 4>& state, Row* rows, int first, Visit visit) const {
        const int row = my_warp() * kWarpSize + ptx::lane() / kAcross, column = ptx::lane() % kAcross * kRun;
        const bool has_column = state && first + column < args.value_dim;
        Float* at = state.at(sequence, head, row, first + column);
        UNROLLED_FOR (int down = 0; down < kWarpSize; down += kRun) {
            const bool has_row = C::kKeyDim == C::kPaddedKeys || row + down < C::kKeyDim;
            visit(at, &element(rows[row + down], column), has_column && has_row);
            at = ptx::advance(at, kRun * state.stride[2]);
        }
    }

    INLINE void read_by_keys() const {
        float2 sums[kTokens] = {};
#pragma unroll 4
        for (int i = 0; i < kWarpSize; i++) {
            const int row = my_warp() * kWarpSize + i;
            const float s = element(shared.entry[row], ptx::lane()),
                        x = element(shared.exit[row], ptx::lane());
            UNROLLED_FOR (int t = 0; t < kTokens; t += 4) {
                const Floats kp = shared.keys[t / 4][row], kr = shared.written_keys[t / 4][row];
                UNROLLED_FOR (int j = 0; j < 4; j++)
                    sums[t + j].x += kp.values[j] * s, sums[t + j].y += kr.values[j] * x;
            }
        }
        UNROLLED_FOR (int t = 0; t < kTokens; t++) shared.reads[my_warp()][t][ptx::lane()] = sums[t];
    }

    static INLINE void add_dot(float& sum, const Floats& a, const Floats& b) {
        UNROLLED_FOR (int c = 0; c < 4; c++) sum += a.values[c] * b.values[c];
    }

    INLINE void take_my_row() {
#pragma unroll 1
        for (int i = 0; i < kWarpSize / 4; i++) {
            const Floats s = shared.entry[threadIdx.x][i], x = shared.exit[threadIdx.x][i];
            Floats dentry;
            add_dot(products.through, s, x);
            UNROLLED_FOR (int c = 0; c < 4; c++) dentry.values[c] = decay * x.values[c];
            UNROLLED_FOR (int t = 0; t < kTokens; t++) {
                if (t % 4 == 0 && t >= length) break;  // An empty sequence hands on X bit for bit.
                const Floats u = shared.u[t][i], y = shared.y[t][i], b = shared.b[t][i];
                add_dot(products.queries[t], y, s);
                add_dot(products.keys[t], b, s);
                add_dot(products.written[t], u, x);
                UNROLLED_FOR (int c = 0; c < 4; c++)
                    dentry.values[c] =
                        fmaf(queries[t], y.values[c], fmaf(keys[t], b.values[c], dentry.values[c]));
            }
            shared.exit[threadIdx.x][i] = dentry;
        }
    }

    // Each entry stays with one thread.
    INLINE void add_token_products(TokenProducts& tokens, bool overwrites) const {
#pragma unroll 1
        for (int entry = threadIdx.x; entry < kTokens * kTokens; entry += C::kPaddedKeys) {
            const int j = entry / kTokens, t = entry % kTokens;
            if (t < j) continue;
            float query = overwrites ? 0.f : tokens.queries[j][t], key = overwrites ? 0.f : tokens.keys[j][t];
            UNROLLED_FOR (int i = 0; i < kWarpSize / 4; i++) {
                const Floats u = shared.u[j][i];
                add_dot(query, shared.y[t][i], u);
                add_dot(key, shared.b[t][i], u);
            }
            tokens.queries[j][t] = query, tokens.keys[j][t] = key;
        }
    }
};

}  // namespace cuspear::kda
