#pragma once

#include "core/philox.h"
#include "cpu/parallel.h"
#include "cpu/simd.h"

namespace sddm::SDDM_TARGET {

// Writes the stream's normals to plane[from, to).
inline void fill_normals(const NoiseStream& stream, float* plane, int64_t from, int64_t to) {
  constexpr int kRun = 4 * kLanes, kHalf = kLanes / 2;
  for (int64_t at = from / 4 * 4; at < to; at += kRun) {
    const auto z =
        four_normals<Math>(stream, (Words)lane_numbers(EachLane{}) + std::uint32_t(at / 4));
    // Each lane holds four neighbouring pixels; two rounds of zipping put them in order.
    const Vec even[2] = {zip<0>(z[0], z[2], EachLane{}), zip<kHalf>(z[0], z[2], EachLane{})};
    const Vec odd[2] = {zip<0>(z[1], z[3], EachLane{}), zip<kHalf>(z[1], z[3], EachLane{})};
    float partial[kRun];
    const bool inside = at >= from && at + kRun <= to;
    float* run = inside ? plane + at : partial;
    for (int i = 0; i < 2; ++i) {
      store(run + 2 * i * kLanes, zip<0>(even[i], odd[i], EachLane{}));
      store(run + (2 * i + 1) * kLanes, zip<kHalf>(even[i], odd[i], EachLane{}));
    }
    if (inside) continue;
    for (int64_t i = larger(at, from); i < smaller(at + kRun, to); ++i) plane[i] = partial[i - at];
  }
}

inline void noise(const NoiseArgs& a, const Launch& launch) {
  const Grid& g = a.grid;
  const int64_t pixels = g.height * g.width;
  parallel_for(g.images * g.channels, launch.threads, [&](int64_t plane, int64_t) {
    const NoiseStream stream{a.keys[plane / g.channels], std::uint32_t(plane % g.channels),
                             std::uint32_t(a.timestep), std::uint32_t(a.stream)};
    fill_normals(stream, a.out + plane * pixels, 0, pixels);
  });
}

}  // namespace sddm::SDDM_TARGET
