// y[r, :] = x[r, :] / max|x[r, :]|; a row of zeros stays zero. One warp for each row.
#include "common/pack.cuh"

using namespace cuspear;

template <class Options>
struct RowScaleArguments {
    View<typename Options::T, 2> y;
    View<const typename Options::T, 2> x;
    int rows, columns;
};

template <class Options>
__global__ void row_scale(const RowScaleArguments<Options> args) {
    const int row = blockIdx.x * blockDim.y + threadIdx.y;
    if (row >= args.rows) return;  // Whole warps leave, so the shuffles stay full.

    float peak = 0.f;
    for (int i = threadIdx.x; i < args.columns; i += kWarpSize) {
        peak = fmaxf(peak, fabsf(convert<float>(*args.x.at(row, i))));
    }
    for (int distance = 16; distance > 0; distance /= 2) {
        peak = fmaxf(peak, __shfl_xor_sync(kWholeWarp, peak, distance));
    }
    for (int i = threadIdx.x; i < args.columns; i += kWarpSize) {
        const float value = convert<float>(*args.x.at(row, i));
        *args.y.at(row, i) = convert<typename Options::T>(peak > 0.f ? value / peak : 0.f);
    }
}
