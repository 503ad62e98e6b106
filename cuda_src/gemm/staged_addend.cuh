// A tile's addend, brought by TMA through the ring in the stages that follow its last step along K.
// It lands during the main loop, so the epilogue never waits for global memory.
#pragma once
#include "common/pack.cuh"
#include "gemm/stage.cuh"
#include "ptx/tma.cuh"

namespace cuspear::gemm {

template <class C, int kColumns>
struct StagedAddend {
    using T = typename C::Out;  // A 16-bit type.
    static constexpr int kPanelColumns = widest_swizzle(kColumns * sizeof(T)) / sizeof(T);
    using Panel = SharedTile<T, C::kTileM, kPanelColumns>;
    static constexpr int kPanels = kColumns / kPanelColumns, kPerStage = sizeof(Stage<C>) / sizeof(Panel);
    static constexpr int kStages = ceil_div(kPanels, kPerStage);

    // By the producer.
    template <class Ring>
    static INLINE void load(Stage<C>* stages, Ring& ring, typename Ring::Cursor& at, const TensorMap& map,
                            ptx::Corner corner) {
        UNROLLED_FOR (int first = 0; first < kPanels; first += kPerStage, at.next()) {
            const int count = min(kPanels - first, kPerStage);
            ptx::Barrier& landed = ring.acquire(at, count * sizeof(Panel));
            UNROLLED_FOR (int i = 0; i < count; i++, corner.column += kPanelColumns)
                ptx::tma_load(panel(stages[at.stage], i).box(0), map, corner, landed);
        }
    }

    template <class Ring>
    static INLINE void wait(Ring& ring, typename Ring::Cursor at) {
        UNROLLED_FOR (int i = 0; i < kStages; i++, at.next()) ring.wait_until_full(at);
    }

    // After `wait`, adds beta * addend to a warp's strips, which are 64 rows apart from `row` of the tile on.
    template <class Strip, int kStrips, class Ring>
    static INLINE void add(Strip (&strips)[kStrips], float beta, const Stage<C>* stages, Ring& ring,
                           typename Ring::Cursor& at, int row) {
        UNROLLED_FOR (int first = 0; first < kPanels; first += kPerStage, at.next()) {
            UNROLLED_FOR (int i = 0; i < kPerStage && first + i < kPanels; i++) {
                UNROLLED_FOR (int strip = 0; strip < kStrips; strip++) {
                    add_panel(strips[strip].d + (first + i) * kPanelColumns / 2, beta,
                              panel(stages[at.stage], i), row + 64 * strip);
                }
            }
            ptx::fence_shared_for_async();  // These reads come before TMA refills the stage.
            __syncwarp();
            ring.release(at.stage);
        }
    }

  private:
    static INLINE const Panel& panel(const Stage<C>& stage, int i) {
        return reinterpret_cast<const Panel*>(&stage)[i];
    }

    static INLINE void add_panel(float* d, float beta, const Panel& panel, int row) {
        UNROLLED_FOR (int slice = 0; slice < kPanelColumns / 16; slice++, d += 8) {
            Pack<T, 8> addend;  // An A operand has the layout of 16 columns of accumulators.
            panel.template load_a<false>(addend.words, row, slice);
            UNROLLED_FOR (int i = 0; i < 8; i++) d[i] = fmaf(beta, addend[i], d[i]);
        }
    }
};

}  // namespace cuspear::gemm
