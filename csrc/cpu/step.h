// A thread takes a whole plane, so the second pass finds it in that core's cache.
#pragma once

#include "core/step.h"
#include "cpu/noise.h"
#include "cpu/walker.h"

namespace sddm::SDDM_TARGET {

// Philox wants long runs, so a run's normals are drawn ahead, into the output.
template <class Step>
SDDM_INLINE auto draw_normals(const Step& step, int64_t first, int64_t count) {
  float* out = step.out();
  if (step.a.keys) fill_normals(step.stream(), out, first, first + count);
  return [out](auto span) SDDM_LAMBDA { return span.load(out); };
}

inline void plain_plane(const StepArgs a, int64_t plane) {
  const PlaneStep<Walker, float, 1> step(a, plane);
  // With no blocks the plane is one long row, taken a cache-sized piece at a time.
  const int64_t pixels = a.grid.height * a.grid.width, piece = 4096;
  for (int64_t top = 0; top * piece < pixels; ++top) {
    const int64_t count = smaller(piece, pixels - top * piece);
    step.advance_plainly({top, 0, 1, count, piece}, draw_normals(step, top * piece, count));
  }
}

template <int K>
void guided_plane(const StepArgs a, int64_t plane, Normals<K>* normals) {
  const Grid& g = a.grid;
  const PlaneStep<Walker, float, K> step(a, plane);
  double totals[kTotals<K>] = {};
  for (int64_t row = 0; row < g.rows; ++row) {
    for (int64_t column = 0; column < g.columns; ++column) {
      const Block block = block_at(g, row, column);
      prefetch_next_band(block, step.in(a.x));
      prefetch_next_band(block, step.in(a.output));
      for (int k = 0; k < a.pull_count; ++k) prefetch_next_band(block, step.in(a.pulls.at[k]));
      const Normals<K> fit = normals[row * g.columns + column] = step.fit(block);
      const auto sums = step.measure(block, fit);
      for (int i = 0; i < kTotals<K>; ++i) totals[i] += sums[i];
    }
  }
  Array<float, K> factors{};
  mix_tangents(a, plane, totals, kPairs<K>, factors.at);
  for (int64_t row = 0; row < g.rows; ++row) {
    const Block band = block_at(g, row, 0);
    const auto draw = draw_normals(step, band.first(), band.height * g.width);
    for (int64_t column = 0; column < g.columns; ++column) {
      const Block block = block_at(g, row, column);
      if (a.noise) prefetch_next_band(block, step.in(a.noise));
      prefetch_next_band(block, step.out());
      const int64_t index = row * g.columns + column;
      step.advance(block, index, Normals<K>(normals[index]), Array<float, K>(factors), draw);
    }
  }
}

inline void step(const StepArgs& a, const Launch& launch) {
  const int64_t planes = a.grid.images * a.grid.channels;
  if (a.form == kNoManifold)
    return parallel_for(planes, launch.threads, [&](int64_t i, int64_t) { plain_plane(a, i); });
  with_vector_count(a.pull_count, [&](auto count) {
    constexpr int K = decltype(count)::value;
    const Buffer<Normals<K>> normals(a.grid.rows * a.grid.columns, launch.threads);
    parallel_for(planes, launch.threads, [&](int64_t plane, int64_t worker) {
      guided_plane<K>(a, plane, normals.slice(worker));
    });
  });
}

}  // namespace sddm::SDDM_TARGET
