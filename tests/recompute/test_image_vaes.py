"""`low_memory` on the VAEs of image models."""

import peft
import pytest
import torch
from diffusers.models.autoencoders import autoencoder_kl_qwenimage
from seeding import noise
from tiny_vaes import IMAGE_VAES, build_vae

import surestep
from surestep.recompute.families import family_of
from surestep.utils.metrics import distance

# A fallback would agree with the plain VAE too.
pytestmark = pytest.mark.filterwarnings("error:surestep saves no memory")


@pytest.fixture(autouse=True)
def gradients(inference, monkeypatch):
    # Its own upsampler rounds to fp32 on the way, which would hide any error below that.
    monkeypatch.setattr(autoencoder_kl_qwenimage.QwenImageUpsample, "forward", torch.nn.Upsample.forward)
    with torch.enable_grad():
        yield


def images_for(name):
    return noise(2, 3, *[1] * (name == "qwen-image"), 16, 24).double()


def train(vae, x):
    """The outputs and gradients, and how many elements of activations were saved."""
    x, saved = x.clone().requires_grad_(), []
    weights = {weight.data_ptr() for weight in vae.parameters()}
    vae.zero_grad()

    def note(tensor):
        saved.append(tensor.numel() * (tensor.data_ptr() not in weights))
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        moments = vae.encode(x).latent_dist.parameters
        images = vae.decode(moments.chunk(2, 1)[0]).sample
    sum((output * noise(*output.shape)).sum() for output in (moments, images)).backward()
    gradients = [weight.grad.flatten() for weight in vae.parameters() if weight.grad is not None]
    return (moments.detach(), images.detach(), x.grad, torch.cat(gradients)), sum(saved)


def assert_same(found, expected):
    assert all(distance(*pair) < 1e-10 for pair in zip(found, expected, strict=True))


@pytest.mark.parametrize("name", IMAGE_VAES)
def test_outputs_and_gradients_are_kept_and_a_fraction_is_held(name):
    vae, x = build_vae(name, torch.float64), images_for(name)
    expected, plain = train(vae, x)
    found, saved = train(surestep.low_memory(vae), x)
    assert_same(found, expected)
    assert saved < plain / 3
    # As the trainer calls it.
    family, clips = family_of(type(vae)), x.view(2, 3, 1, 16, 24)
    fake = family.decode(vae, family.encode(vae, clips).chunk(2, 1)[0])
    assert distance(fake.clamp(-1, 1).view(x.shape), expected[1].clamp(-1, 1)) < 1e-10


def test_a_lora_on_attention_trains_in_low_memory():
    vae, x = build_vae("sd", torch.float64), images_for("sd")
    before, _ = train(vae, x)
    peft.inject_adapter_in_model(peft.LoraConfig(r=2, target_modules=["to_v"], init_lora_weights=False), vae)
    expected, _ = train(vae, x)
    assert distance(expected[1], before[1]) > 1e-3
    assert_same(train(surestep.low_memory(vae), x)[0], expected)


def test_tiling_runs_as_before_with_a_warning():
    vae, x = build_vae("sd", torch.float64, sample_size=16), images_for("sd")
    vae.enable_tiling()
    vae.tile_overlap_factor = 0
    expected, _ = train(vae, x)
    with pytest.warns(UserWarning, match="has tiling enabled"):
        assert_same(train(surestep.low_memory(vae), x)[0], expected)


@pytest.mark.parametrize(
    "steps", [(surestep.accelerate, surestep.low_memory), (surestep.low_memory, surestep.accelerate)]
)
def test_accelerate_leaves_it_alone(steps):
    vae, x = build_vae("sd", torch.float64), images_for("sd")
    expected, plain = train(vae, x)
    for step in steps:
        step(vae)
    found, saved = train(vae, x)
    assert_same(found, expected)
    assert saved < plain / 3 and train(surestep.restore(vae), x)[1] == plain
