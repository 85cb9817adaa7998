// A thread takes a whole plane, so the second pass finds it in that core's cache.
#pragma once

#include "core/step.h"
#include "cpu/noise.h"
#include "cpu/walker.h"

namespace sddm::SDDM_TARGET {

// Philox wants long runs, so a run's normals are drawn ahead, into the output.
template <class Step>
SDDM_INLINE auto draw_normals(const Step& step, int64_t first, int64_t count) {
  if (step.a.keys) fill_normals(step.stream(), step.out(), first, first + count);
  const float* normals = step.a.noise ? step.in(step.a.noise) : step.out();
  return [normals](auto span) SDDM_LAMBDA { return span.load(normals); };
}

inline void plain_plane(const StepArgs a, int64_t plane) {
  const PlaneStep<Walker<1>, float, 1> step(a, plane);
  // With no blocks the plane is one long row, taken a cache-sized piece at a time.
  const int64_t pixels = a.grid.height * a.grid.width, piece = 4096;
  for (int64_t top = 0; top * piece < pixels; ++top) {
    const int64_t count = smaller(piece, pixels - top * piece);
    step.advance_plainly({top, 0, 1, count, piece}, draw_normals(step, top * piece, count));
  }
}

// More vectors fill the registers by themselves.
template <int K>
constexpr int kStepAbreast = K <= 2 ? kRegisters / 8 : 1;

// `fits` has room for every block's Normals.
template <int K>
void guided_plane(const StepArgs a, int64_t plane, Normals<float, K>* fits, Vec* stash) {
  constexpr int G = kStepAbreast<K>;
  const Grid& g = a.grid;
  double totals[kTotals<K>] = {};
  for (int64_t row = 0; row < g.rows; ++row) {
    walk_band<G>(g, row, [&](auto walker, const Block block, int64_t column) {
      const PlaneStep<decltype(walker), float, K> step(a, plane);
      const auto fit = step.fit(block, Stash(stash, block, step.in(a.x), step.in(a.output)));
      std::memcpy(fits + row * g.columns + column, &fit, sizeof(fit));
      const auto sums = step.measure(block, fit, Stash(stash, block, step.pull(1)));
      for (int i = 0; i < kTotals<K>; ++i)
        for (const float sum : sums[i].at) totals[i] += sum;
    });
  }
  Array<float, K> factors{};
  mix_tangents(a, plane, totals, kPairs<K>, factors.at);
  for (int64_t row = 0; row < g.rows; ++row) {
    const Block band = block_at(g, row, 0);
    const auto draw =
        draw_normals(PlaneStep<Walker<1>, float, K>(a, plane), band.first(), band.height * g.width);
    walk_band<G>(g, row, [&](auto walker, const Block block, int64_t column) {
      const PlaneStep<decltype(walker), float, K> step(a, plane);
      typename decltype(step)::Fit fit;
      std::memcpy(&fit, fits + row * g.columns + column, sizeof(fit));
      const Stash parking(stash, block, step.in(a.x), step.in(a.output), step.pull(1),
                          step.in(a.noise ? a.noise : a.x), step.out());
      step.advance(block, row * g.columns + column, fit, factors, draw, parking);
    });
  }
}

inline void step(const StepArgs& a, const Launch& launch) {
  const Grid& g = a.grid;
  const int64_t planes = g.images * g.channels;
  if (a.form == kNoManifold)
    return parallel_evenly(planes, launch.threads, [&](int64_t i, int64_t) { plain_plane(a, i); });
  with_vector_count(a.pull_count, [&](auto count) {
    constexpr int K = decltype(count)::value;
    const Buffer<Normals<float, K>> fits(g.rows * g.columns, launch.threads);
    const int64_t spans =
        ceil_div(g.height, g.rows) * ceil_div(ceil_div(g.width, g.columns), kLanes);
    const Buffer<Vec> stashes(spans * (K + 1) * smaller<int64_t>(kStepAbreast<K>, g.columns),
                              launch.threads);
    parallel_evenly(planes, launch.threads, [&](int64_t plane, int64_t worker) {
      guided_plane<K>(a, plane, fits.slice(worker), stashes.slice(worker));
    });
  });
}

}  // namespace sddm::SDDM_TARGET
