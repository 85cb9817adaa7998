#pragma once

#include "core/min_norm.h"
#include "cpu/parallel.h"

namespace sddm::SDDM_TARGET {

inline void min_norm(const MinNormArgs& a, const Launch& launch) {
  const int size = int(a.vectors);
  parallel_for(a.problems, launch.threads, [&](int64_t i, int64_t) {
    solve_min_norm(a.gram + i * size * size, size, (1u << size) - 1, a.weights + i * size);
  });
}

}  // namespace sddm::SDDM_TARGET
