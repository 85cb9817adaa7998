#pragma once

#include "cpu/walker.h"

namespace sddm::SDDM_TARGET {

inline void block_moments(const MomentsArgs& a, const Launch& launch) {
  for_each_block(a.grid, launch,
                 [a](auto walker, const Block block, int64_t offset, int64_t index) {
                   const float* x = floats(a.x) + offset;
                   const auto centre = centre_of<decltype(walker)>(block, x);
                   walker.write(a.mean + index, centre.mean());
                   walker.write(a.std + index, std_of<decltype(walker)>(block, x, centre));
                 });
}

}  // namespace sddm::SDDM_TARGET
