"""No argument may crash the interpreter. .ci/run repeats these under ASan."""

import random

import pytest
import torch
from support import assert_close

from sddm_fast import InputError, ops
from sddm_fast.ops import native

needs_kernels = pytest.mark.skipif("cpu" not in native.BACKENDS, reason="built without kernels")


def spoil(value, pick):
    if isinstance(value, list | tuple):
        return pick([[], [spoil(v, pick) for v in value], list(value) * 9])
    if not isinstance(value, torch.Tensor):
        return pick([0, -1, 2**40, 1.5, (1,), (2, 10**6), float("nan")])
    return pick(
        [
            lambda x: x[..., :-1],
            lambda x: x[:0],
            lambda x: x[0],
            lambda x: x[None],
            lambda x: x.transpose(0, -1),
            lambda x: x[..., :1].expand(x.shape),
            lambda x: x.repeat_interleave(2, -1)[..., ::2],
            lambda x: x.to(pick([torch.int32, torch.int64, torch.bool, torch.complex64])),
            lambda x: x.to(pick([torch.float16, torch.bfloat16, torch.float64])),
            lambda x: x.to("meta"),
            lambda x: x.to_sparse(),
            lambda x: x * pick([torch.nan, torch.inf, 1e30]),
            lambda x: x.numpy(),
        ]
    )(value)


def valid_calls(pick):
    b, c, h, w, f = pick([1, 2]), pick([1, 2, 5]), pick([2, 5, 17]), pick([2, 9, 33]), pick([1, 13])
    grid = pick([1, h // 2]), pick([1, 2, w])
    x, moments, bank = (
        torch.randn(b, c, h, w),
        torch.rand(2, b, c, *grid),
        (torch.randn(f, c, 3, 3), torch.randn(f)),
    )
    keys, pulls = ops.philox_keys(0, range(b)), pick([0, 1, 3, 7])

    def step(x, eps, pulls, mean, std, noise, keys, timestep, backend):
        noise = noise if h == 5 else ops.Philox(keys, timestep)
        return ops.manifold_step(
            x,
            eps,
            pulls,
            mean,
            std,
            abar_t=0.3,
            abar_s=0.4,
            ratios=[1.0] * len(pulls),
            noise=noise,
            backend=backend,
        )

    return [
        (ops.block_moments, x, grid),
        (ops.project, x, x, grid),
        (ops.restrict, x, *moments),
        (ops.min_norm, torch.randn(b, pulls + 1, pulls + 1)),
        (ops.philox_normal, keys, x.shape[1:], 3, 1),
        (ops.feature_moments, x, *bank, grid),
        (ops.feature_pull, x, *bank, *torch.rand(2, b, f, *grid)),
        (ops.group_norm_silu, x, pick([1, c]), *torch.randn(2, b, c)),
        (step, x, x, [x] * pulls, *moments, x, keys, 5),
    ]


@needs_kernels
@pytest.mark.parametrize("seed", range(4))
def test_spoiled_arguments_work_or_raise(seed):
    pick, outcomes = random.Random(seed).choice, []
    for _ in range(100):
        for op, *args in valid_calls(pick):
            op(*args, backend="cpu")
            index = pick(range(len(args)))
            args[index] = spoil(args[index], pick)
            try:
                op(*args, backend="cpu")
                outcomes.append(True)
            except (InputError, TypeError):
                outcomes.append(False)
    assert 0.1 < sum(outcomes) / len(outcomes) < 0.9


def test_an_empty_batch_gives_an_empty_result(backend):
    x = torch.zeros(0, 2, 8, 8)
    mean, std = backend.block_moments(x, 2)
    assert (
        backend.manifold_step(x, x, [x], mean, std, abar_t=0.3, abar_s=0.4, ratios=[1], eta=0).shape
        == x.shape
    )


def test_a_named_backend_never_falls_back():
    x = torch.zeros(1, 1, 4, 4)
    with pytest.raises(InputError, match="backend cuda cannot run on cpu"):
        ops.block_moments(x, 1, "cuda")
    with pytest.raises(InputError, match="float64"):
        ops.block_moments(x.double(), 1, "cpu")
    with pytest.raises(InputError, match="at least 2"):
        ops.block_moments(x, 4)


@needs_kernels
def test_torch_library_accepts_the_registrations():
    x, v = torch.randn(2, 2, 4, 6, 9, requires_grad=True)
    (mean, std), gain = torch.rand(2, 2, 4, 2, 3), torch.randn(2, 9, requires_grad=True)
    keys, bank = ops.philox_keys(0, "ab"), (torch.randn(4, 4, 3, 3), torch.randn(4))
    x, v, still = x.detach().requires_grad_(), v.detach().requires_grad_(), x.detach()
    for name, args in {
        "block_moments": (x, 2, 3),
        "project": (x, v, 2, 3),
        "restrict": (x, mean, std),
        "min_norm": (torch.eye(3),),
        "philox_normal": (keys, [1, 3, 3], 1, 1),
        "feature_moments": (still, *bank, 2, 3),
        "feature_pull": (still, *bank, mean, std),
        "norm_forward": (x, gain, gain, 3, 1e-5),
        "step": (still, still, [still], mean, std, torch.rand(22), None, keys, None, 2, True),
    }.items():
        report = torch.library.opcheck(getattr(torch.ops.sddm_fast, name).default, ("cpu", *args))
        assert set(report.values()) == {"SUCCESS"}


@needs_kernels
def test_ops_compile_into_one_graph():
    def guided(x, y, filters, keys):
        mean, std = ops.block_moments(y, 2)
        pull = ops.feature_pull(x, filters, None, *ops.feature_moments(y, filters, None, 2))
        x = ops.restrict(x, mean, std) + ops.project(x, y, 2)[0] * ops.min_norm(x[0, 0] @ x[0, 0].T)
        x = ops.group_norm_silu(x, 1, mean[..., 0, 0], std[..., 0, 0])
        return ops.manifold_step(
            x, y, [pull], mean, std, abar_t=0.3, abar_s=0.4, ratios=[2.0], noise=ops.Philox(keys, 1)
        )

    args = (*torch.randn(2, 1, 3, 8, 8), torch.randn(4, 3, 3, 3), ops.philox_keys(0, [0]))
    assert_close(
        torch.compile(guided, fullgraph=True, backend="aot_eager")(*args), guided(*args), 1e-5
    )
