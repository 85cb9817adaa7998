"""diffusers is the outside judge of our U-Net and of plain sampling."""

import json

import pytest
import torch
from support import assert_close, cli

from sddm_fast import InputError, load_model, ops, translate

diffusers = pytest.importorskip("diffusers")

SMALL = {
    "sample_size": 8,
    "block_out_channels": (16, 32),
    "down_block_types": ("AttnDownBlock2D", "DownBlock2D"),
    "up_block_types": ("UpBlock2D", "AttnUpBlock2D"),
    "layers_per_block": 1,
    "norm_num_groups": 4,
}
VARIANTS = [
    {},
    {
        "attention_head_dim": None,
        "downsample_padding": 0,
        "flip_sin_to_cos": False,
        "freq_shift": 1,
    },
    {"resnet_time_scale_shift": "scale_shift", "attn_norm_num_groups": 4, "out_channels": 6},
    {
        "add_attention": False,
        "downsample_type": "resnet",
        "upsample_type": "resnet",
        "up_block_types": ("ResnetUpsampleBlock2D", "AttnUpBlock2D"),
        "time_embedding_dim": 24,
    },
]


def pipeline(**changes):
    return diffusers.DDPMPipeline(
        diffusers.UNet2DModel(**SMALL | changes).eval(), diffusers.DDPMScheduler()
    )


def test_the_hub_model_matches(hub_model):
    models = [load_model(hub_model, backend=backend) for backend in ("reference", "auto")]
    x, t = torch.randn(2, 3, 32, 32), torch.tensor([3, 700])
    wanted = diffusers.UNet2DModel.from_pretrained(hub_model)(x, t).sample
    for model in models:
        assert_close(model(x, t), wanted, 1e-4)


@pytest.mark.parametrize("changes", VARIANTS)
def test_folders_load_and_export(changes, tmp_path):
    theirs, x, t = pipeline(**changes), torch.randn(2, 3, 8, 12), torch.tensor([3, 700])
    theirs.save_pretrained(tmp_path / "nested")
    theirs.unet.save_pretrained(tmp_path / "flat", safe_serialization=False)
    theirs.scheduler.save_pretrained(tmp_path / "flat")
    wanted = theirs.unet(x, t).sample
    for layout in ("nested", "flat"):
        assert_close(load_model(tmp_path / layout)(x, t), wanted, 1e-4)
    cli("export", tmp_path / "flat", "--out", tmp_path / "exported")
    assert_close(
        diffusers.DDPMPipeline.from_pretrained(tmp_path / "exported").unet(x, t).sample,
        wanted,
        1e-6,
    )


def test_our_own_models_export_where_diffusers_has_the_architecture(photo_model, tmp_path):
    cli("export", photo_model, "--out", tmp_path / "out")
    exported, x, t = (
        diffusers.DDPMPipeline.from_pretrained(tmp_path / "out"),
        torch.randn(1, 3, 8, 8),
        torch.tensor([9]),
    )
    assert exported.scheduler.config.prediction_type == "v_prediction"
    assert_close(exported.unet(x, t).sample, load_model(photo_model)(x, t), 1e-4)
    assert "cannot hold" in cli("export", "cfhtls", "--out", tmp_path / "no", code=1)


@pytest.mark.parametrize(
    "file, key, value",
    [
        ("unet/config.json", "act_fn", "mish"),
        ("unet/config.json", "time_embedding_type", "fourier"),
        ("unet/config.json", "num_class_embeds", 10),
        ("unet/config.json", "center_input_sample", True),
        ("unet/config.json", "down_block_types", ["SkipDownBlock2D", "DownBlock2D"]),
        ("scheduler/scheduler_config.json", "thresholding", True),
        ("scheduler/scheduler_config.json", "beta_schedule", "sigmoid"),
        ("scheduler/scheduler_config.json", "_class_name", "ScoreSdeVeScheduler"),
    ],
)
def test_a_config_we_cannot_honour_is_named(file, key, value, tmp_path):
    pipeline().save_pretrained(tmp_path)
    (tmp_path / file).write_text(
        json.dumps(json.loads((tmp_path / file).read_text()) | {key: value})
    )
    with pytest.raises(InputError, match=key):
        load_model(tmp_path)


@pytest.mark.parametrize(
    "steps, eta, config",
    [
        (10, 0.0, {}),
        (20, 1.0, {}),
        (8, 0.5, {"prediction_type": "v_prediction", "beta_schedule": "squaredcos_cap_v2"}),
    ],
)
def test_plain_sampling_is_ddim_scheduler(steps, eta, config):
    theirs = pipeline()
    theirs.scheduler = scheduler = diffusers.DDIMScheduler(**config)
    scheduler.set_timesteps(steps)
    keys = ops.philox_keys(4, range(2))
    x = ops.philox_normal(keys, (3, 8, 8), 0, stream=0)
    for t in scheduler.timesteps.tolist():
        noise = ops.philox_normal(keys, (3, 8, 8), t)
        x = scheduler.step(
            theirs.unet(x, t).sample.detach(),
            t,
            x,
            eta,
            use_clipped_model_output=True,
            variance_noise=noise,
        ).prev_sample
    ours = translate(
        theirs,
        torch.zeros_like(x),
        "plain",
        4,
        range(2),
        timesteps=scheduler.timesteps.tolist(),
        eta=eta,
    )
    assert_close(ours, x, 1e-3)
