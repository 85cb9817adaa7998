"""Stand-ins for a GPU, so that the code which only a GPU would reach runs without one."""

import importlib.util
from contextlib import contextmanager, nullcontext
from functools import cache
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from sddm_fast.models import graphs, hardware, selfcheck
from sddm_fast.ops import backends

A100, T4 = hardware.Chip("cuda", "bfloat16"), hardware.Chip("cuda", "float16")
APPLE = hardware.Chip("mps")


def hasten_interpreter():
    """It patches Triton's language again at every helper's call, which is most of its time."""
    if torch.cuda.is_available() or not importlib.util.find_spec("triton"):
        return
    from triton.runtime import interpreter

    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once(function):
        ours = function.__module__.startswith("sddm_fast")
        if ours not in patched:
            patched[ours] = patch(function)
            # Triton 3.6 reads a loop's bound in a way that NumPy 2.4 refuses.
            interpreter.tl.tensor.__index__ = lambda scalar: scalar.handle.data.item()
        return patched[ours]

    def launch_afresh(*arguments, **options):
        patched.clear()
        return launch(*arguments, **options)

    # It also widens every integer sum, for an assertion that only its debug mode makes.
    object.__setattr__(interpreter.interpreter_builder.options, "sanitize_overflow", False)
    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh


hasten_interpreter()


class Tape(TorchDispatchMode):
    """A graph on the host. Like CUDA's, it repeats kernels on fixed memory, and runs no Python."""

    def __init__(self):
        super().__init__()
        self.steps = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert op is not torch.ops.aten._local_scalar_dense.default, "a graph cannot read a value"
        result = op(*args, **(kwargs or {}))
        self.steps.append((op, args, kwargs or {}, result))
        return result

    def replay(self):
        for op, args, kwargs, result in self.steps:
            if not op.is_view:
                args, kwargs = tree_map_only(torch.Tensor, torch.detach, (args, kwargs))
                for old, new in zip(*map(tree_leaves, (result, op(*args, **kwargs))), strict=True):
                    if isinstance(old, torch.Tensor):
                        old.detach().copy_(new)


def record_on_tape(work, device):
    with Tape() as tape:
        output = work()
    return tape.replay, output


@contextmanager
def fresh_choices(self_check=False):
    """Nothing that is chosen inside is remembered outside."""
    with (
        mock.patch.object(hardware, "_chosen", cache(hardware._chosen.__wrapped__)),
        mock.patch.object(hardware, "_fault", cache(hardware._fault.__wrapped__)),
        mock.patch.object(backends, "FAILED", set()),
        nullcontext() if self_check else mock.patch.object(selfcheck, "mismatch", lambda *_: None),
    ):
        yield


@contextmanager
def choices_of(chip, memory=15 * 2**30, self_check=False):
    """The CPU gets that chip's choices. Triton is interpreted: keep the images and steps few."""
    if torch.cuda.is_available():
        pytest.skip("a real GPU needs no rehearsal")
    with (
        mock.patch.object(hardware, "chip_of", lambda device: chip),
        mock.patch.object(hardware, "free_memory", lambda device: memory),
        mock.patch.object(graphs, "record", record_on_tape),
        fresh_choices(self_check),
    ):
        yield
