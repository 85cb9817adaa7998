// The guided step in three launches: measure the blocks, mix each plane's tangents, advance the
// blocks. A warp takes a block, so that one image fills the GPU.
#pragma once

#include "core/step.h"
#include "cuda/noise.cuh"

namespace sddm::SDDM_TARGET {

template <class Step>
SDDM_INLINE auto drawing(const Step& step) {
  const NoiseStream stream = step.a.keys ? step.stream() : NoiseStream{};
  return [stream, &step](auto span) {
    return step.a.noise ? span.load(step.in(step.a.noise)) : span_normals(stream, span);
  };
}

template <class T>
__global__ void plain_kernel(const __grid_constant__ StepArgs a) {
  for_each_block(a.grid, [&](const Block& block, int64_t, int64_t index) {
    const PlaneStep<Walker<T>, T, 1> step(a, index / a.grid.columns);
    step.advance_plainly(block, drawing(step));
  });
}

// A plane's part of the workspace: its K factors, then each total of every block.
template <int K>
SDDM_INLINE float* workspace_of(const StepArgs& a, int64_t plane) {
  return a.workspace + plane * (K + kTotals<K> * a.grid.rows * a.grid.columns);
}

template <class T, int K>
__global__ void __launch_bounds__(kThreads, 1) measure_kernel(const __grid_constant__ StepArgs a) {
  const int64_t blocks = a.grid.rows * a.grid.columns;
  for_each_block(a.grid, [&](const Block& block, int64_t, int64_t index) {
    const PlaneStep<Walker<T>, T, K> step(a, index / blocks);
    const auto sums = step.measure(block, step.fit(block, Recompute{}), Recompute{});
    if (threadIdx.x % kWarp) return;
    float* totals = workspace_of<K>(a, step.plane) + K + index % blocks;
    SDDM_UNROLL for (int i = 0; i < kTotals<K>; ++i) totals[i * blocks] = sums[i];
  });
}

// A thread block takes a plane. It adds in a fixed order, so every run gives the same bits.
template <int K>
__global__ void mix_kernel(const __grid_constant__ StepArgs a) {
  __shared__ double shares[kTotals<K>][kThreads], totals[kTotals<K>];
  const int64_t blocks = a.grid.rows * a.grid.columns;
  for (int64_t plane = blockIdx.x; plane < a.grid.images * a.grid.channels; plane += gridDim.x) {
    float* workspace = workspace_of<K>(a, plane);
    for (int i = 0; i < kTotals<K>; ++i) {
      double share = 0;
      for (int64_t index = threadIdx.x; index < blocks; index += kThreads)
        share += workspace[K + i * blocks + index];
      shares[i][threadIdx.x] = share;
    }
    __syncthreads();
    if (threadIdx.x < kTotals<K>) {
      double total = 0;
      for (int thread = 0; thread < kThreads; ++thread) total += shares[threadIdx.x][thread];
      totals[threadIdx.x] = total;
    }
    __syncthreads();
    if (threadIdx.x) continue;
    for (int k = 0; k < K; ++k) workspace[k] = 0;
    mix_tangents(a, plane, totals, kPairs<K>, workspace);
  }
}

template <class T, int K>
__global__ void __launch_bounds__(kThreads, 1) advance_kernel(const __grid_constant__ StepArgs a) {
  const Grid& g = a.grid;
  const int64_t blocks = g.rows * g.columns, last_plane = g.images * g.channels - 1;
  for_each_block(g, [&](const Block& block, int64_t, int64_t index) {
    // Backwards, so that it begins with the planes that measuring left in the L2 cache.
    const PlaneStep<Walker<T>, T, K> step(a, last_plane - index / blocks);
    Array<float, K> factors;
    SDDM_UNROLL for (int k = 0; k < K; ++k) factors[k] = workspace_of<K>(a, step.plane)[k];
    step.advance(block, index % blocks, step.fit(block, Recompute{}), factors, drawing(step),
                 step.out());
  });
}

inline void step(const StepArgs& args, const Launch& launch) {
  with_type(launch, [&](auto type) {
    using T = Element<decltype(type)>;
    if (args.form == kNoManifold) {
      StepArgs a = args;
      a.grid = in_pieces(a.grid);
      return start_per_block(plain_kernel<T>, a, launch);
    }
    with_vector_count(args.pull_count, [&](auto count) {
      constexpr int K = decltype(count)::value;
      start_per_block(measure_kernel<T, K>, args, launch);
      start(mix_kernel<K>, args.grid.images * args.grid.channels, kThreads, args, launch);
      start_per_block(advance_kernel<T, K>, args, launch);
    });
  });
}

}  // namespace sddm::SDDM_TARGET
