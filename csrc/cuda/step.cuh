// The guided step in one launch. A thread block takes a whole plane, so the min-norm problem needs
// only shared memory, and the second pass follows the first while the plane is still in cache.
#pragma once

#include "core/step.h"
#include "cuda/noise.cuh"

namespace sddm::SDDM_TARGET {

// More vectors need more registers a thread, and so fewer threads.
template <int K>
constexpr int kStepThreads = K <= 2 ? 512 : 256;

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

template <class T, int K>
__global__ void __launch_bounds__(kStepThreads<K>, 1)
    step_kernel(const __grid_constant__ StepArgs a) {
  constexpr int kWarps = kStepThreads<K> / kWarp;
  __shared__ double totals[kWarps][kTotals<K>];
  __shared__ Array<float, K> factors;
  const Grid& g = a.grid;
  const int warp = threadIdx.x / kWarp, blocks = int(g.rows * g.columns), columns = int(g.columns);
  const bool leader = threadIdx.x % kWarp == 0;

  for (int64_t plane = blockIdx.x; plane < g.images * g.channels; plane += gridDim.x) {
    const PlaneStep<Walker<T>, T, K> step(a, plane);
    for (int i = 0; leader && i < kTotals<K>; ++i) totals[warp][i] = 0;
    for (int index = warp; index < blocks; index += kWarps) {
      const Block block = block_at(g, index / columns, index % columns);
      const auto sums = step.measure(block, step.fit(block, Recompute{}), Recompute{});
      SDDM_UNROLL for (int i = 0; i < kTotals<K>; ++i) if (leader) totals[warp][i] += sums[i];
    }
    __syncthreads();
    if (threadIdx.x == 0) {
      for (int other = 1; other < kWarps; ++other)
        for (int i = 0; i < kTotals<K>; ++i) totals[0][i] += totals[other][i];
      factors = {};
      mix_tangents(a, plane, totals[0], kPairs<K>, factors.at);
    }
    __syncthreads();
    // Backwards: the blocks that were read last are the likeliest to be in cache.
    for (int index = blocks - 1 - warp; index >= 0; index -= kWarps) {
      const Block block = block_at(g, index / columns, index % columns);
      step.advance(block, index, step.fit(block, Recompute{}), factors, drawing(step), step.out());
    }
  }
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
      start(step_kernel<T, K>, args.grid.images * args.grid.channels, kStepThreads<K>, args,
            launch);
    });
  });
}

}  // namespace sddm::SDDM_TARGET
