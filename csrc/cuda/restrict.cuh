#pragma once

#include "cuda/launch.cuh"

namespace sddm::SDDM_TARGET {

template <class T>
__global__ void restrict_kernel(const RestrictArgs a) {
  for_each_block(a.grid, [&](const Block& block, int64_t offset, int64_t index) {
    const T* x = static_cast<const T*>(a.x) + offset;
    restrict_block<Walker<T>>(block, x, centre_of<Walker<T>>(block, x), true, a.mean[index],
                              a.std[index], static_cast<T*>(a.out) + offset);
  });
}

inline void restrict_blocks(const RestrictArgs& a, const Launch& launch) {
  with_type(launch, [&](auto type) {
    start_per_block(restrict_kernel<Element<decltype(type)>>, a, launch);
  });
}

}  // namespace sddm::SDDM_TARGET
