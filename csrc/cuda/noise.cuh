#pragma once

#include "core/philox.h"
#include "cuda/launch.cuh"

namespace sddm::SDDM_TARGET {

struct Math {
  static SDDM_INLINE float to_float(std::uint32_t x) { return float(x); }
  static SDDM_INLINE float sqrt(float x) { return sqrtf(x); }
  static SDDM_INLINE float log(float x) { return logf(x); }
  static SDDM_INLINE void cos_sin(float turns, float& cosine, float& sine) {
    sincospif(2 * turns, &sine, &cosine);
  }
  static SDDM_INLINE void multiply(std::uint32_t x, std::uint32_t factor, std::uint32_t& high,
                                   std::uint32_t& low) {
    high = __umulhi(x, factor);
    low = x * factor;
  }
};

template <class T>
SDDM_INLINE auto span_normals(const NoiseStream& stream, const Span<T>& span) {
  constexpr int N = Span<T>::N;
  Pack<float, N> z{};
  // A span that starts inside a Philox call takes one call more. Selecting, and not indexing,
  // keeps the pack in registers.
  _Pragma("unroll 1") for (int first = -(span.at % 4); first < span.count; first += 4) {
    const auto four = four_normals<Math>(stream, std::uint32_t(span.at + first) / 4);
    SDDM_UNROLL for (int i = 0; i < N; ++i) {
      SDDM_UNROLL for (int j = 0; j < 4; ++j) z.at[i] = i == first + j ? four[j] : z.at[i];
    }
  }
  return z;
}

// Where no statistics are needed, a plane is one row cut into pieces, a warp each.
constexpr int kPiece = 512;

inline Grid in_pieces(const Grid& g) {
  const int64_t pixels = g.height * g.width;
  return {g.images, g.channels, 1, pixels, 1, (pixels + kPiece - 1) / kPiece};
}

__global__ void noise_kernel(const NoiseArgs a) {
  for_each_block(a.grid, [&](const Block& block, int64_t offset, int64_t index) {
    const int64_t plane = index / a.grid.columns;
    const NoiseStream stream{a.keys[plane / a.grid.channels],
                             std::uint32_t(plane % a.grid.channels), std::uint32_t(a.timestep),
                             std::uint32_t(a.stream)};
    Walker<float>::each(block,
                        [&](auto span) { span.store(a.out + offset, span_normals(stream, span)); });
  });
}

inline void noise(const NoiseArgs& args, const Launch& launch) {
  NoiseArgs a = args;
  a.grid = in_pieces(a.grid);
  start_per_block(noise_kernel, a, launch);
}

}  // namespace sddm::SDDM_TARGET
