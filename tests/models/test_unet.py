import copy

import pytest
import torch
from support import random_unet, relative_error

from sddm_fast.models.layer_cpu import fuse_linear_layers
from sddm_fast.models.model import Model
from sddm_fast.ops import native
from sddm_fast.ops.packing import frozen

NETWORKS = [
    {
        "widths": (12, 24, 48),
        "groups": 4,
        "attention": (1,),
        "head_channels": 12,
    },  # groups of 3, 6, 12
    {"widths": (32, 64), "groups": 8, "scale_shift": True, "residual_resampling": True},
    {"widths": (16, 16), "groups": 0, "scale_shift": True, "pad_after": True},
]


def both(**changes):
    unet = random_unet(**changes).eval()
    return Model(unet), Model(copy.deepcopy(unet), backend="reference")


@pytest.mark.parametrize("changes", NETWORKS)
@pytest.mark.parametrize("sides", [(28, 28), (13, 35), (1, 3)])
@torch.no_grad()
def test_the_fast_path_matches_at_any_size(changes, sides):
    (fast, plain), x, t = both(**changes), torch.randn(3, 3, *sides), torch.tensor([0, 500, 999])
    assert fast(x, t).shape == x.shape
    assert relative_error(fast(x, t), plain(x, t)) < 1e-4


@pytest.mark.parametrize("changes", NETWORKS)
def test_training_gradients_match(changes):
    x, t, gradients = torch.randn(2, 3, 12, 8), torch.tensor([3, 700]), []
    for model in both(**changes):
        model(x, t).square().mean().backward()
        gradients.append(torch.cat([p.grad.flatten() for p in model.parameters()]))
    assert relative_error(*gradients) < 1e-4


@pytest.mark.skipif(not native.INSTRUCTION_SETS, reason="the kernels were not built")
@pytest.mark.parametrize("changes", NETWORKS)
def test_frozen_weights_are_packed_once_for_the_gradient(changes, monkeypatch):
    fast, plain = (model.requires_grad_(False) for model in both(**changes))
    x, t = torch.randn(2, 3, 12, 8, requires_grad=True), torch.tensor([3, 700])
    launch, launched = native.Native.launch, set()

    def recorded(self, kernel, like, /, **fields):
        launched.add("unpacked" if "weight" in fields else kernel)
        launch(self, kernel, like, **fields)

    def gradient(model):
        return torch.autograd.grad(model(x, t).square().sum(), x)[0]

    with frozen():
        gradient(fast)
        monkeypatch.setattr(native.Native, "launch", recorded)
        assert relative_error(gradient(fast), gradient(plain)) < 1e-4
    assert "conv" in launched and not launched & {"unpacked", "conv_gradient"}


@pytest.mark.skipif(not native.INSTRUCTION_SETS, reason="the kernels were not built")
def test_fused_linear_layers_match():
    layers = (torch.nn.Linear(20, 70), torch.nn.GELU(), torch.nn.Linear(70, 9, bias=False))
    plain = torch.nn.Sequential(*layers).requires_grad_(False)
    fuse_linear_layers(fast := copy.deepcopy(plain))
    x = torch.randn(3, 20, 11, requires_grad=True)
    assert relative_error(fast(x.mT), plain(x.mT)) < 1e-5
    gradients = [torch.autograd.grad(net(x.mT).square().sum(), x)[0] for net in (fast, plain)]
    assert relative_error(*gradients) < 1e-5


@torch.no_grad()
def test_transformed_weights_never_go_stale():
    (fast, plain), x, t = both(), torch.randn(2, 3, 16, 16), torch.tensor([3, 700])

    def fused_optimiser(model):
        for parameter in model.parameters():
            parameter.grad = torch.ones_like(parameter)
        torch.optim.AdamW(model.parameters(), 0.01, fused=True).step()

    def swap_two_filters(model):
        weight = model.network.stem.conv.weight.data
        weight[:2] = weight[:2].flip(0)

    for update in (
        lambda model: model.network.stem.conv.weight.mul_(2),
        lambda model: model.network.head.conv.weight.data.neg_(),
        lambda model: model.load_state_dict({k: 0.9 * v for k, v in model.state_dict().items()}),
        lambda model: model.network.middle.attentions[0].qkv.conv.bias.data.add_(1),
        swap_two_filters,
        fused_optimiser,
    ):
        with frozen():
            before = fast(x, t)
        update(fast)
        update(plain)
        assert relative_error(before, plain(x, t)) > 1e-3
        with frozen():
            assert relative_error(fast(x, t), plain(x, t)) < 1e-4


@torch.no_grad()
def test_the_network_compiles_into_one_graph():
    (fast, plain), x, t = both(), torch.randn(1, 3, 8, 8), torch.tensor([3])
    compiled = torch.compile(fast.network, fullgraph=True, backend="aot_eager")
    assert relative_error(compiled(x, t), plain(x, t)) < 1e-4


def test_the_fingerprint_ignores_the_memory_layout():
    model = Model(random_unet())
    wanted = model.fingerprint()
    assert model.to(memory_format=torch.channels_last).fingerprint() == wanted
