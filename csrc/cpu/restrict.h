#pragma once

#include "cpu/walker.h"

namespace sddm::SDDM_TARGET {

inline void restrict_blocks(const RestrictArgs& a, const Launch& launch) {
  for_each_block(a.grid, launch, [&](const Block& block, int64_t offset, int64_t index) {
    const float* x = floats(a.x) + offset;
    float* out = floats(a.out) + offset;
    prefetch_next_band(block, x);
    prefetch_next_band(block, out);
    restrict_block<Walker>(block, x, centre_of<Walker>(block, x), true, a.mean[index], a.std[index],
                           out);
  });
}

}  // namespace sddm::SDDM_TARGET
