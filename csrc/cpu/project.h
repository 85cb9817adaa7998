#pragma once

#include "cpu/walker.h"

namespace sddm::SDDM_TARGET {

inline void project(const ProjectArgs& a, const Launch& launch) {
  for_each_block(a.grid, launch, [a](auto walker, const Block block, int64_t offset, int64_t) {
    const float *x = floats(a.x) + offset, *v = floats(a.v) + offset;
    float *tangent = floats(a.tangent) + offset, *normal = floats(a.normal) + offset;
    project_block<decltype(walker)>(block, x, v, tangent, normal);
  });
}

}  // namespace sddm::SDDM_TARGET
