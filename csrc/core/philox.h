// Philox4x32-10 (Salmon et al. 2011) and Box-Muller, for one word or a SIMD vector of words.
// docs/method.md gives the counter layout. `Math` holds the target's elementary functions.
#pragma once

#include "core/common.h"

namespace sddm::SDDM_TARGET {

constexpr std::uint32_t kStepStream = 1;

struct NoiseStream {
  std::uint64_t key;
  std::uint32_t channel, timestep, stream;
};

// The normals of a plane's pixels 4 * quad to 4 * quad + 3.
template <class Math, class Words>
SDDM_INLINE auto four_normals(const NoiseStream& s, Words quad) {
  const Words zero{};
  Words c[4] = {quad, zero + s.channel, zero + s.timestep, zero + s.stream};
  std::uint32_t k0 = std::uint32_t(s.key), k1 = std::uint32_t(s.key >> 32);
  SDDM_UNROLL for (int round = 0; round < 10; ++round) {
    Words high0, low0, high1, low1;
    Math::multiply(c[0], 0xD2511F53u, high0, low0);
    Math::multiply(c[2], 0xCD9E8D57u, high1, low1);
    c[0] = high1 ^ c[1] ^ k0;
    c[1] = low1;
    c[2] = high0 ^ c[3] ^ k1;
    c[3] = low0;
    k0 += 0x9E3779B9u;
    k1 += 0xBB67AE85u;
  }
  Array<decltype(Math::to_float(quad)), 4> z;
  SDDM_UNROLL for (int i = 0; i < 4; i += 2) {
    const auto uniform = (Math::to_float(c[i] >> 9) + 0.5f) * 0x1p-23f;
    const auto turns = (Math::to_float(c[i + 1] >> 9) + 0.5f) * 0x1p-23f;
    const auto radius = Math::sqrt(Math::log(uniform) * -2.0f);
    Math::cos_sin(turns, z[i], z[i + 1]);
    z[i] *= radius;
    z[i + 1] *= radius;
  }
  return z;
}

}  // namespace sddm::SDDM_TARGET
