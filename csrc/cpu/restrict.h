#pragma once

#include "cpu/walker.h"

namespace sddm::SDDM_TARGET {

inline void restrict_blocks(const RestrictArgs& a, const Launch& launch) {
  for_each_block(a.grid, launch,
                 [a](auto walker, const Block block, int64_t offset, int64_t index) {
                   const float* x = floats(a.x) + offset;
                   float* out = floats(a.out) + offset;
                   restrict_block<decltype(walker)>(block, x, centre_of<decltype(walker)>(block, x),
                                                    true, walker.read(a.mean + index, 1),
                                                    walker.read(a.std + index, 1), out);
                 });
}

}  // namespace sddm::SDDM_TARGET
