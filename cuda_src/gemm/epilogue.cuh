// What every GEMM kernel does around its sums:
//
//     sum = bias + a b;    out = Activation(alpha * sum) + beta * addend
//
// Only `linear` has a bias or an activation, and its alpha is 1.
// If kGated, b and the bias have 2n columns, and out = Activation(sum[:, :n]) * sum[:, n:] + beta * addend.
// A split of K writes its part to index `split` of the outer batch axis, for finish.cuh to add up.
//
// Options: Sum (float or int), Out, Bias, Addend, Activation; kHasBias, kHasAddend, kGated;
// kRun, the number of neighbouring columns of `out` and `addend` that one access may reach.
#pragma once
#include "common/activation.cuh"
#include "common/pack.cuh"
#include "gemm/schedule.cuh"
#include "ptx/warp.cuh"

namespace cuspear::gemm {

template <class C>
struct Epilogue {
    using Sum = typename C::Sum;
    using Activation = Either<kSame<typename C::Activation, Gelu> && kSame<typename C::Out, bf16>,
                              GeluForBf16, typename C::Activation>;
    View<typename C::Out, 4> out;
    View<const typename C::Addend, 4> addend;
    View<const typename C::Bias, 1> bias;
    Sum alpha, beta;
    int m, n;

    // What the sum of a column starts from; `half` is 1 for the second half of a gated product.
    INLINE Sum start(int column, int half) const {
        if constexpr (C::kHasBias) {
            return convert<Sum>(*bias.at(min(column, n - 1) + half * n));
        } else {
            return 0;
        }
    }

    // One row of the output. Its methods take N neighbouring columns, and ignore those beyond the edges.
    struct Row {
        const Epilogue& epilogue;
        typename C::Out* out;
        const typename C::Addend* addend;
        int columns;

        // Turns sums into results. `up` is their second half, if gated.
        template <int N>
        INLINE void finish(int column, Sum* sums, const Sum* up) const {
            constexpr int kRun = N < C::kRun ? N : C::kRun;
            Sum added[N] = {};
            UNROLLED_FOR (int i = 0; i < N && C::kHasAddend; i += kRun) {
                if (column + i < columns)
                    load_run<kRun>(added + i, addend + offset(epilogue.addend, column + i));
            }
            UNROLLED_FOR (int i = 0; i < N; i++) {
                if constexpr (!kSame<Activation, Identity>) {
                    sums[i] = Activation::value(sums[i]);
                } else if constexpr (!C::kHasBias) {
                    sums[i] *= epilogue.alpha;
                }
                if constexpr (C::kGated) sums[i] *= up[i];
                if constexpr (C::kHasAddend) sums[i] += epilogue.beta * added[i];
            }
        }

        template <int N>
        INLINE void store(int column, const Sum* results) const {
            constexpr int kRun = N < C::kRun ? N : C::kRun;
            UNROLLED_FOR (int i = 0; i < N; i += kRun) {
                if (column + i < columns)
                    store_run<kRun>(out + offset(epilogue.out, column + i), results + i);
            }
        }

        template <class T>
        static INLINE i64 offset(const View<T, 4>& view, int column) {
            return C::kRun > 1 ? column : column * view.stride[3];
        }
    };

    INLINE Row row(const Job& job, int index) const {
        const int outer = job.outer + job.split;
        return {*this, out.at(outer, job.inner, index), addend.at(outer, job.inner, index),
                index < m ? n : 0};
    }
};

// A warp's tensor-core accumulators for 16 x kSums sums, laid out as in ptx/mma.cuh. They make kColumns
// columns of the output: if gated, the second half of them multiplies the first.
template <class C, int kSums>
struct Strip {
    static constexpr int kColumns = C::kGated ? kSums / 2 : kSums;
    typename C::Sum d[kSums / 2];

    INLINE void start(const Epilogue<C>& epilogue, int first_column) {
        UNROLLED_FOR (int i = 0; i < kSums / 2; i++) {
            const int column = i / 4 * 8 + i % 2;
            d[i] = i % 4 < 2
                       ? epilogue.start(first_column + lane_column() + column % kColumns, column / kColumns)
                       : d[i - 2];
        }
    }

    // Turns kCount columns of the strip, from `begin` on, into results.
    template <int kCount>
    INLINE void finish(const Epilogue<C>& epilogue, const Job& job, int row, int column, int begin) {
        for_each_pair<kCount>(epilogue, job, row, begin, [&](const auto& line, int at, int i) {
            line.template finish<2>(column + at, d + i, C::kGated ? d + i + kColumns / 2 : d);
        });
    }

    INLINE void finish_and_store(const Epilogue<C>& epilogue, const Job& job, int row, int column) {
        constexpr int kBatch = kColumns % 32 ? 16 : 32;  // The addend's loads for these columns overlap.
        UNROLLED_FOR (int begin = 0; begin < kColumns; begin += kBatch) {
            finish<kBatch>(epilogue, job, row, column, begin);
            for_each_pair<kBatch>(epilogue, job, row, begin, [&](const auto& line, int at, int i) {
                line.template store<2>(column + at, d + i);
            });
        }
    }

  private:
    static INLINE int lane_column() { return ptx::lane() % 4 * 2; }

    template <int kCount, class Visit>
    static INLINE void for_each_pair(const Epilogue<C>& epilogue, const Job& job, int row, int begin,
                                     Visit visit) {
        UNROLLED_FOR (int half = 0; half < 2; half++) {
            const auto line = epilogue.row(job, row + ptx::lane() / 4 + 8 * half);
            UNROLLED_FOR (int at = 0; at < kCount; at += 8)
                visit(line, begin + at + lane_column(), (begin + at) / 2 + 2 * half);
        }
    }
};

}  // namespace cuspear::gemm
