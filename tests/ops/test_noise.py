import torch
from support import assert_close

from sddm_fast import ops
from sddm_fast.ops.reference.noise import philox


def test_philox_gives_random123s_known_answers():
    assert [int(w) for w in philox((0, 0, 0, 0), torch.tensor(0))] == [
        0x6627E8D5,
        0xE169C58D,
        0xBC57AC4C,
        0x9B00DBD8,
    ]
    digits_of_pi = (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344)
    words = philox(digits_of_pi, torch.tensor(0x299F31D0_A4093822))
    assert [int(w) for w in words] == [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1]


def test_every_backend_draws_the_same(backend):
    keys = ops.philox_keys(3, "abc") * torch.tensor([1, -1, 1])
    assert (keys < 0).any()
    wanted = ops.philox_normal(keys, (2, 35, 31), 999, 2, "reference")
    assert_close(backend.philox_normal(keys, (2, 35, 31), 999, 2), wanted, 5e-6)


def test_streams_are_normal_and_independent():
    def draw(seed=0, name="a", draw=0, timestep=0, stream=0):
        return ops.philox_normal(
            ops.philox_keys(seed, [name], draw), (2, 256, 256), timestep, stream
        )[0].flatten(1)

    z = torch.cat(
        [draw(), draw(seed=1), draw(name="b"), draw(draw=1), draw(timestep=1), draw(stream=1)]
    )
    z = torch.cat([z, z[:1].roll(1, 1), z[:1].roll(2, 1)])
    assert_close(z @ z.T / z.shape[1], torch.eye(len(z)), 0.02)
    assert abs(z.mean()) < 0.005
    assert abs((z**4).mean() - 3) < 0.05
