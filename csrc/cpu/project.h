#pragma once

#include "cpu/walker.h"

namespace sddm::SDDM_TARGET {

inline void project(const ProjectArgs& a, const Launch& launch) {
  for_each_block(a.grid, launch, [&](const Block& block, int64_t offset, int64_t) {
    const float *x = floats(a.x) + offset, *v = floats(a.v) + offset;
    float *tangent = floats(a.tangent) + offset, *normal = floats(a.normal) + offset;
    prefetch_next_band(block, x);
    prefetch_next_band(block, v);
    prefetch_next_band(block, tangent);
    prefetch_next_band(block, normal);
    project_block<Walker>(block, x, v, tangent, normal);
  });
}

}  // namespace sddm::SDDM_TARGET
