// Many tensors in one launch. Their addresses travel as arguments, so gradients may move from step to step
// with no table to upload. Each block takes one chunk of one tensor. See kernels/adamw.py.
//
// Options: the types T and Grad; kSlots; kThreads, and kChunk elements for each block; kLine.
#pragma once
#include "common/pack.cuh"

namespace cuspear::optim {

constexpr int kWidth = 4;  // Elements in a thread's access.

template <class C>
struct Slot {
    View<typename C::T, 1> parameter;
    View<const typename C::Grad, 1> grad;
    int size;
    int first_block;  // Rises from slot to slot. That of an unused slot lies past the grid.
    int first_line;   // Of the optimiser's state, in units of kLine elements.
    int is_aligned;   // Whether both arrays allow accesses of kWidth elements.
    float weight_decay;
};

template <class C>
INLINE const Slot<C>& slot_of_block(const Slot<C> (&slots)[C::kSlots]) {
    static_assert((C::kSlots & (C::kSlots - 1)) == 0);
    int index = 0;
    UNROLLED_FOR (int step = C::kSlots / 2; step > 0; step /= 2) {
        if (slots[index + step].first_block <= int(blockIdx.x)) index += step;
    }
    return slots[index];
}

// kWidth neighbours of a slot's tensors, of which the last may lie past the end.
struct Piece {
    int start, count;
    bool is_whole;  // One aligned access reaches it.

    // Elements past the end read as 0.
    template <class T>
    INLINE void load(float* values, const T* array) const {
        if (is_whole) return load_run<kWidth>(values, array + start);
        UNROLLED_FOR (int i = 0; i < kWidth; i++)
            values[i] = i < count ? convert<float>(array[start + i]) : 0.f;
    }

    template <class T>
    INLINE void store(T* array, const float* values) const {
        if (is_whole) return store_run<kWidth>(array + start, values);
        UNROLLED_FOR (int i = 0; i < kWidth; i++) {
            if (i < count) array[start + i] = convert<T>(values[i]);
        }
    }
};

// Calls visit(piece) for this thread's part of the block's chunk. Alignment has no say in who gets what.
template <class C, class Visit>
INLINE void for_each_piece(const Slot<C>& slot, Visit visit) {
    const int first = (blockIdx.x - slot.first_block) * C::kChunk + threadIdx.x * kWidth;
    UNROLLED_FOR (int offset = 0; offset < C::kChunk; offset += C::kThreads * kWidth) {
        const int start = first + offset, count = slot.size - start;
        if (count > 0) visit(Piece{start, count, slot.is_aligned && count >= kWidth});
    }
}

// What all elements share in one step.
struct Factors {
    float grad_scale;  // From clipping.
    float rate;
    float first_correction, second_correction;  // 1 / (1 - beta^step)
    float is_skipped;
};

}  // namespace cuspear::optim
