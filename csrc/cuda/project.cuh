#pragma once

#include "cuda/launch.cuh"

namespace sddm::SDDM_TARGET {

template <class T>
__global__ void project_kernel(const ProjectArgs a) {
  for_each_block(a.grid, [&](const Block& block, int64_t offset, int64_t) {
    project_block<Walker<T>>(
        block, static_cast<const T*>(a.x) + offset, static_cast<const T*>(a.v) + offset,
        static_cast<T*>(a.tangent) + offset, static_cast<T*>(a.normal) + offset);
  });
}

inline void project(const ProjectArgs& a, const Launch& launch) {
  with_type(launch, [&](auto type) {
    start_per_block(project_kernel<Element<decltype(type)>>, a, launch);
  });
}

}  // namespace sddm::SDDM_TARGET
