// y[row] = layer_norm(words[id] + positions[position] + offset), for the token at sources[row] in `ids`.
//
// The position is the token's column. With kSkipsPadding it is padding_id for that id, and otherwise
// padding_id + 1 + the number of other ids before it. An id outside the table gives NaN, and a source outside
// `ids` stands for the first token.
//
// Options: those of norm/layer.cuh; Id; kSkipsPadding.
#pragma once
#include "norm/layer.cuh"

namespace cuspear::text {

template <class C>
struct EmbedArgs {
    View<typename C::T, 4> y;
    View<const typename C::Id, 2> ids;
    View<const int, 1> sources;
    View<const typename C::T, 2> words, positions;
    View<const typename C::T, 1> offset;  // Optional.
    norm::Affine<C> affine;
    norm::Rows rows;
    Divisor columns;  // Of ids.
    int id_count, vocabulary, padding_id;
};

// The three rows that are added.
template <class C>
struct Summed {
    norm::Row<C, typename C::T> word, position, offset;
    float poison;  // 0 or NaN.

    INLINE Pack<float, C::kWidth> at(int pack, int column) const {
        const auto words = word.at(pack, column), positions = position.at(pack, column);
        const auto offsets = offset.start ? offset.at(pack, column) : decltype(words){};
        Pack<float, C::kWidth> sums;
        UNROLLED_FOR (int i = 0; i < C::kWidth; i++)
            sums.set(i, words[i] + offsets[i] + positions[i] + poison);
        return sums;
    }
};

template <class C>
__global__ void __launch_bounds__(C::kThreads) embed(const __grid_constant__ EmbedArgs<C> args) {
    const norm::Place<C> place(args.rows);
    ptx::wait_for_previous_launch();
    int sequence = place.columns ? *args.sources.at(place.inner) : 0;
    if (u32(sequence) >= u32(args.id_count)) sequence = 0;
    const int column = args.columns.split_off(sequence);
    const i64 id = *args.ids.at(sequence, column);

    int position = column;
    if constexpr (C::kSkipsPadding) {
        float before = 0.f;
        for (int i = threadIdx.x % C::kRowThreads; i < column; i += C::kRowThreads)
            before += *args.ids.at(sequence, i) != args.padding_id;
        before = group_sum<C::kRowThreads>(before);
        position = args.padding_id + (id == args.padding_id ? 0 : 1 + int(before));
    }
    const bool is_known = u64(id) < u64(args.vocabulary);
    const Summed<C> row = {{place, args.words.at(is_known ? id : 0)},
                           {place, args.positions.at(position)},
                           {place, args.offset.data},
                           is_known ? 0.f : __int_as_float(0x7fc00000)};
    norm::standardize(args.rows, place, row, 0.f, args.affine, args.y);
}

}  // namespace cuspear::text
