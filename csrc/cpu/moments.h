#pragma once

#include "cpu/walker.h"

namespace sddm::SDDM_TARGET {

inline void block_moments(const MomentsArgs& a, const Launch& launch) {
  for_each_block(a.grid, launch, [&](const Block& block, int64_t offset, int64_t index) {
    const float* x = floats(a.x) + offset;
    prefetch_next_band(block, x);
    const Centre centre = centre_of<Walker>(block, x);
    a.mean[index] = centre.mean();
    a.std[index] = std_of<Walker>(block, x, centre);
  });
}

}  // namespace sddm::SDDM_TARGET
