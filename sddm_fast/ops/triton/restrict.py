import triton
import triton.language as tl
from torch import Tensor

from sddm_fast.ops.triton.blocks import chunks, count_of, pixels, place, read, slots, tiling
from sddm_fast.ops.triton.launch import launch
from sddm_fast.ops.triton.moments import centre_of, centred, squares_of, standard_deviation


@triton.jit
def restrict_kernel(
    x: tl.tensor, mean: tl.tensor, std: tl.tensor, out: tl.tensor, G: tl.tuple
) -> None:
    plane, block = place(tl.program_id(0), G)
    centre = centre_of(x, plane, block, G)
    own_std = standard_deviation(squares_of(x, centre, plane, block, G), count_of(block))
    slot, real = slots(plane, block, G)
    gain, level = read(std, slot, real) / own_std, read(mean, slot, real)
    for chunk in range(chunks(G)):
        at, mask = pixels(plane, block, chunk, G)
        tl.store(out + at, centred(read(x, at, mask), centre) * gain + level, mask)


def restrict(x: Tensor, mean: Tensor, std: Tensor) -> Tensor:
    (g, programs), out = tiling(x, *mean.shape[2:]), x.new_empty(x.shape)
    launch(restrict_kernel, programs, x, mean.float(), std.float(), out, g, warps=g.warps())
    return out
