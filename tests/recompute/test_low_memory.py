"""`low_memory` keeps a VAE's outputs and gradients, and holds far less between them."""

import copy
import pickle

import peft
import pytest
import torch
from diffusers.models.autoencoders import autoencoder_kl_cogvideox, autoencoder_kl_wan
from tiny_models import noise
from tiny_vaes import VAES, build_vae

import surestep
from surestep.ops import op
from surestep.recompute import families, layer
from surestep.recompute.prologues import ClipNorm, PixelNorm
from surestep.recompute.stages import convolve
from surestep.utils.metrics import distance
from surestep.utils.tolerances import tolerance

# A fallback would agree with the plain VAE too.
pytestmark = pytest.mark.filterwarnings("error:surestep saves no memory")


@pytest.fixture(autouse=True)
def gradients(inference, monkeypatch):
    # Wan's own upsampler rounds to fp32 on the way, which would hide any error below that.
    monkeypatch.setattr(autoencoder_kl_wan.WanUpsample, "forward", torch.nn.Upsample.forward)
    with torch.enable_grad():
        yield


def through_methods(vae, x):
    moments = vae.encode(x).latent_dist.parameters
    return moments, vae.decode(moments.chunk(2, 1)[0]).sample


def through_halves(vae, x):
    moments, _ = vae.encoder(x)
    return moments, vae.decoder(moments.chunk(2, 1)[0])[0]


def train(vae, way, frames, batch=1):
    """Every output and gradient, by name."""
    weight = next(vae.parameters())
    x = noise(batch, 3, frames, 16, 32).to(weight).requires_grad_()
    vae.zero_grad()
    outputs = way(vae, x)
    sum((output * noise(*output.shape).to(output)).sum() for output in outputs).backward()
    found = {name: weight.grad for name, weight in vae.named_parameters() if weight.grad is not None}
    return found | {"input": x.grad, "moments": outputs[0].detach(), "video": outputs[1].detach()}


def assert_close(found, expected, tolerance=1e-10):
    assert found.keys() == expected.keys()
    # Some gradients are zero but for rounding, such as that of a bias in front of a norm.
    floor = 1e-4 * max(tensor.norm() for tensor in expected.values())
    for name, tensor in expected.items():
        assert (found[name] - tensor).norm() <= tolerance * max(tensor.norm(), floor), name


def count_saved_bytes(work):
    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        kept = work()
    assert kept[1].requires_grad
    return sum(storages.values())


WAYS = [*((name, through_methods) for name in VAES), ("cogvideox", through_halves)]


@pytest.mark.parametrize("frames", [1, 17, 49])
@pytest.mark.parametrize(("name", "way"), WAYS)
def test_outputs_and_gradients_are_kept_at_any_slice_size(name, way, frames, device, monkeypatch):
    vae = build_vae(name, torch.float64).to(device)
    batch = 1 if frames == 49 else 2
    expected = train(vae, way, frames, batch)
    assert surestep.low_memory(vae) is vae
    # From one frame a slice to the whole clip. Nothing of one run may reach the next.
    for elements in (20_000, 2**26) if frames == 49 else (1, 20_000, 2**26):
        monkeypatch.setattr(layer, "SLICE_ELEMENTS", elements)
        assert_close(train(vae, way, frames, batch), expected)


@pytest.mark.parametrize(("name", "way"), WAYS)
def test_a_fraction_is_held_for_the_backward_pass(name, way):
    vae, x = build_vae(name), noise(1, 3, 17, 32, 32)
    plain = count_saved_bytes(lambda: way(vae, x))
    surestep.low_memory(vae)
    assert count_saved_bytes(lambda: way(vae, x)) < plain / 4
    surestep.restore(vae)
    assert count_saved_bytes(lambda: way(vae, x)) == plain


@pytest.mark.parametrize(
    ("name", "frames"), [("cogvideox", 2), ("cogvideox", 13), ("cogvideox", 16), ("wan", 7)]
)
def test_lengths_that_do_not_round_trip_come_back_as_before(name, frames):
    vae = build_vae(name, torch.float64)
    expected = train(vae, through_methods, frames)
    assert_close(train(surestep.low_memory(vae), through_methods, frames), expected)


@pytest.mark.parametrize("frozen", ["encoder", "decoder", "conv", "norm"])
def test_frozen_weights_get_no_gradient(frozen):
    vae = build_vae("cogvideox", torch.float64)
    for name, weight in vae.named_parameters():
        weight.requires_grad_(frozen not in name)
    expected = train(vae, through_methods, 17)
    assert_close(train(surestep.low_memory(vae), through_methods, 17), expected)


@pytest.mark.parametrize(("name", "way"), WAYS)
def test_autocast_is_as_close_to_the_truth_as_before(name, way, device):
    def with_autocast(vae, x):
        with torch.autocast(device.type, torch.bfloat16):
            return way(vae, x)

    def run(vae, way):
        return torch.cat([tensor.flatten().double() for tensor in train(vae, way, 9).values()])

    truth, vae = run(build_vae(name, torch.float64).to(device), way), build_vae(name).to(device)
    allowed = 1.25 * distance(run(vae, with_autocast), truth)
    assert 1e-4 < distance(run(surestep.low_memory(vae), with_autocast), truth) <= allowed


@pytest.mark.gpu
@pytest.mark.parametrize("elements", [1, 2**26])
def test_the_kernels_give_the_true_gradients(elements, launches, monkeypatch):
    monkeypatch.setattr(layer, "SLICE_ELEMENTS", elements)
    expected = train(build_vae("cogvideox", torch.float64).cuda(), through_halves, 17, 2)
    found = train(surestep.low_memory(build_vae("cogvideox").cuda()), through_halves, 17, 2)
    assert_close(found, expected, 1e-3)
    assert {"moments", "modulate", "modulation_sums", "unmodulate"} <= set(launches)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("channels", [5, 96])
def test_wans_norm_is_one_kernel_in_each_direction(dtype, channels, new_machine, launches):
    x, gradient = (noise(2, 3, 5, 3, channels, seed=seed).to(new_machine, dtype)[:, 1:] for seed in (0, 1))
    gamma = noise(channels).to(new_machine).requires_grad_()
    found = PixelNorm()(x.requires_grad_(), 0, {"gamma": gamma})
    exact = [x.detach().double().requires_grad_(), gamma.detach().double().requires_grad_()]
    expected = torch.nn.functional.silu(
        torch.nn.functional.normalize(exact[0], dim=4) * exact[1] * channels**0.5
    )
    gradients = torch.autograd.grad(found, (x, gamma), gradient)
    exact_gradients = torch.autograd.grad(expected, exact, gradient.double())
    for ours, theirs in zip((found, *gradients), (expected, *exact_gradients), strict=True):
        assert distance(ours, theirs) < tolerance("op", dtype)
    # The first launch of each is its check.
    assert launches == ["pixel_norm"] * 2 + ["pixel_norm_gradients"] * 2 and not op.failures


def test_half_precision_keeps_the_gradient_of_a_large_clips_statistics(device):
    """For each element it is far below one rounding, but it adds up in the weights' gradients."""
    x = noise(1, 4, 512, 512, 2).to(device, torch.bfloat16).requires_grad_()
    ones = torch.ones(2, device=device)
    tensors = {"weight": ones.diag()[..., None, None, None], "bias": ones, "gamma": ones, "beta": ones}
    with torch.autocast(device.type, torch.bfloat16):
        out, _ = convolve(x, layer.Layer(ClipNorm(1, 1e-6), tensors))
    out.backward(noise(*out.shape, seed=1).to(out))
    # A norm ignores a shift of its input, so the sum is zero. Without that gradient it is about one norm.
    assert x.grad.double().sum().abs() < 0.02 * x.grad.double().norm()


@pytest.mark.parametrize("name", ["cogvideox", "wan"])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda vae: pickle.loads(pickle.dumps(vae))])
def test_a_copy_is_independent_and_saves_as_much(name, duplicate):
    vae, x = surestep.low_memory(build_vae(name)), noise(1, 3, 9, 16, 16)
    twin = duplicate(vae)
    assert count_saved_bytes(lambda: through_methods(twin, x)) == count_saved_bytes(
        lambda: through_methods(vae, x)
    )
    through_methods(twin, x)[1].sum().backward()
    assert [next(model.parameters()).grad is None for model in (vae, twin)] == [True, False]


def add_hook(vae):
    vae.decoder.mid_block.register_forward_hook(lambda module, inputs, out: (2 * out[0], out[1]))


def add_lora(vae):
    config = peft.LoraConfig(r=2, target_modules=["upsamplers.0.conv"], init_lora_weights=False)
    peft.inject_adapter_in_model(config, vae)


def wrap_around(vae):
    vae.decoder.up_blocks[0].upsamplers[0].conv.padding_mode = "circular"


@pytest.mark.parametrize(
    ("name", "change"),
    [
        *(("cogvideox", change) for change in (add_hook, add_lora, wrap_around)),
        ("wan", lambda vae: vae.enable_tiling(16, 16, 8, 8)),
    ],
)
def test_what_is_not_understood_runs_as_before_with_a_warning(name, change):
    vae = surestep.low_memory(build_vae(name, torch.float64))
    before = train(vae, through_methods, 9)
    change(vae)
    with pytest.warns(UserWarning, match="saves no memory"):
        found = train(vae, through_methods, 9)
    assert distance(found["video"], before["video"]) > 1e-3
    assert_close(found, train(surestep.restore(vae), through_methods, 9))


def test_another_class_is_refused_by_name():
    with pytest.raises(surestep.SurestepError, match=r"AutoencoderKLWan, not Linear$"):
        surestep.low_memory(torch.nn.Linear(1, 1))


def test_a_changed_diffusers_is_refused(monkeypatch):
    cls = autoencoder_kl_cogvideox.CogVideoXDownsample3D
    own = cls.forward
    monkeypatch.setattr(cls, "forward", lambda module, x: own(module, x.flip(2)))
    monkeypatch.setattr(families, "_why_changed", families._why_changed.__wrapped__)
    with pytest.raises(surestep.SurestepError, match="differs from surestep's implementation"):
        surestep.low_memory(build_vae("cogvideox"))


def test_the_random_state_is_left_alone():
    vae, state = build_vae("magvit"), torch.get_rng_state()
    families._why_changed.cache_clear()
    surestep.low_memory(vae)
    assert torch.equal(torch.get_rng_state(), state)
