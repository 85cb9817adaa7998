#pragma once

#include "core/min_norm.h"
#include "cuda/launch.cuh"

namespace sddm::SDDM_TARGET {

__global__ void min_norm_kernel(const MinNormArgs a) {
  const int size = int(a.vectors);
  for (int64_t i = blockIdx.x * kWarp + threadIdx.x; i < a.problems; i += gridDim.x * kWarp)
    solve_min_norm(a.gram + i * size * size, size, (1u << size) - 1, a.weights + i * size);
}

inline void min_norm(const MinNormArgs& a, const Launch& launch) {
  start(min_norm_kernel, (a.problems + kWarp - 1) / kWarp, kWarp, a, launch);
}

}  // namespace sddm::SDDM_TARGET
