"""FLUX, SD3, Wan and CogVideoX, with what people add to them."""

import copy
import pickle

import diffusers
import peft
import pytest
import tiny_pipelines
import torch
from diffusers.models import attention_dispatch
from tiny_generations import latents_of
from tiny_models import CASES, TRANSFORMERS, Twins, noise, seeded

import surestep
from onediffx import compile_pipe
from surestep import ops
from surestep.utils.arguments import map_tensors
from surestep.utils.metrics import distance
from surestep.weights.packing import packed

FAMILIES = ["flux", "sd3.5", "wan-from-image", "cogvideox-5b"]
EXTRAS = {"flux": "joint_attention_kwargs", "sd3.5": "joint_attention_kwargs"}


def add_loras(model, seed=0):
    model.add_adapter(peft.LoraConfig(r=2, target_modules="all-linear"))
    for name, weight in model.named_parameters():
        if "lora_" in name:
            weight.copy_(0.2 * noise(*weight.shape, seed=seed))


def first_block(model):
    return (getattr(model, "blocks", None) or model.transformer_blocks)[0]


def first_attention(model):
    return next(module for module in model.modules() if hasattr(module, "processor"))


def fallbacks_of(report):
    """On a GPU, unknown code also costs the graph."""
    return [fallback for fallback in report.fallbacks if "has no CUDA graph" not in fallback.reason]


def both(twins):
    return twins.plain, twins.fast


@pytest.mark.parametrize("name", FAMILIES)
def test_loras_and_weights_are_followed_and_stay_fast(name, device, cpu_graphs):
    twins = Twins(name, device, graphs=True)
    twins.follow(lambda model: [weight.data.mul_(1.1) for weight in model.parameters()])
    attention = first_attention(twins.fast)
    assert packed([attention.to_q.weight, attention.to_k.weight, attention.to_v.weight]) is not None
    twins.follow(add_loras)
    twins.follow(lambda model: None, **{EXTRAS.get(name, "attention_kwargs"): {"scale": 0.3}})
    twins.follow(lambda model: model.fuse_lora(lora_scale=2.0))
    assert (twins.report.plain_calls, twins.report.fallbacks) == (0, [])
    assert twins.report.graphs_captured


@pytest.mark.parametrize("name", FAMILIES)
def test_a_users_processor_costs_only_its_layer(name, device):
    def set_own(model):
        attention = first_attention(model)

        class Halving(type(attention.processor)):
            def __call__(self, attn, hidden_states, *args, **kwargs):
                return super().__call__(attn, hidden_states / 2, *args, **kwargs)

        attention.set_processor(Halving())

    twins = Twins(name, device, strict=False)
    twins.follow(set_own)
    (fallback,) = fallbacks_of(twins.report)
    assert "Halving" in fallback.reason and twins.report.blocks_fast == twins.report.blocks_total


@pytest.mark.parametrize("name", ["flux", "sd3", "wan-from-image", "cogvideox-5b"])
def test_fused_projections_are_the_ones_read(name, device):
    def fuse(model):
        model.fuse_qkv_projections()
        for key, weight in model.named_parameters():
            if "qkv" in key or "_kv" in key:
                weight.mul_(1.5)

    twins = Twins(name, device)
    twins.follow(fuse)
    assert twins.report.plain_calls == 0


def test_sd3s_fused_processor_is_called_where_it_leaves_out_the_norms(device):
    model = seeded(CASES["sd3"].cls, **CASES["sd3"].settings, qk_norm="rms_norm").to(device)
    before = CASES["sd3"].run(model)
    model.fuse_qkv_projections()
    expected = CASES["sd3"].run(model)
    assert (
        distance(CASES["sd3"].run(surestep.accelerate(model)), expected)
        < 1e-5
        < distance(before, expected) / 10
    )
    assert "FusedJointAttnProcessor2_0" in str(surestep.report(model))


@pytest.mark.parametrize("for_all", [False, True])
@pytest.mark.parametrize("name", ["flux", "wan-from-image"])
def test_the_attention_back_end_is_the_users(name, for_all, device, monkeypatch):
    registry, key = attention_dispatch._AttentionBackendRegistry, "_native_math"
    own = registry._backends[key]
    monkeypatch.setitem(registry._backends, key, lambda **kwargs: 2 * own(**kwargs))
    twins = Twins(name, device)
    if for_all:
        before = twins.agree(calls=3)
        with diffusers.attention_backend(key):
            assert distance(twins.agree(calls=3), before) > 1e-3
    else:
        twins.follow(lambda model: first_attention(model).set_attention_backend(key))
    assert (twins.report.plain_calls, twins.report.graphs_captured) == (0, device.type == "cuda")


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("saving", ["block_level", "leaf_level", "casting"])
def test_offloading_and_fp8_weights(saving, name, device):
    twins = Twins(name, device, strict=saving == "block_level")
    twins.agree()
    for model in both(twins):
        if saving == "casting":
            model.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)
        else:
            model.enable_group_offload(device, offload_type=saving, num_blocks_per_group=1)
    inputs = map_tensors(lambda tensor: tensor.to(device), twins.case.inputs(2, 4, 4))
    expected, result = (model(**inputs).sample for model in both(twins))
    assert distance(result, expected) < 1e-5
    has_no_fast_layer = saving == "leaf_level"
    assert (twins.report.fast_calls, twins.report.plain_calls) == ((1, 1) if has_no_fast_layer else (2, 0))
    assert "rerun" not in str(twins.report)


@pytest.mark.parametrize(
    "config",
    [
        diffusers.FirstBlockCacheConfig(threshold=1e9),
        diffusers.PyramidAttentionBroadcastConfig(2, current_timestep_callback=lambda: 500),
    ],
    ids=["first block", "broadcast"],
)
def test_diffusers_caches_keep_working(config, device):
    exact, plain, fast = (tiny_pipelines.flux().to(device) for _ in range(3))
    surestep.accelerate(fast)
    for pipe in (plain, fast):
        pipe.transformer.enable_cache(config)
    expected = latents_of(plain, 4)
    assert distance(latents_of(fast, 4), expected) < 1e-5 < distance(latents_of(exact, 4), expected) / 10
    assert surestep.report(fast).parts["transformer"].fast_calls == 4


def test_flux_with_a_mask_and_a_controlnets_residuals(device):
    twins = Twins("flux", device, strict=False)
    before = twins.agree()
    residuals = {f"controlnet_{kind}_samples": [noise(2, 96, 48)] for kind in ("block", "single_block")}
    assert distance(twins.agree(**residuals), before) > 0.01 and not twins.report.fallbacks
    mask = {"attention_mask": noise(103, 103) > 0}
    assert distance(twins.agree(joint_attention_kwargs=mask), before) > 1e-3
    assert "was given attention_mask" in str(twins.report)


def test_out_of_memory_slices_the_feed_forwards(device, monkeypatch):
    twins, own = Twins("wan", device), ops.linear_gelu
    twins.agree()

    def in_little_room(x, *weights):
        if x.shape[1] > 8:
            raise torch.OutOfMemoryError("no room")
        return own(x, *weights)

    monkeypatch.setattr(ops, "linear_gelu", in_little_room)
    with pytest.warns(UserWarning, match="in slices"):
        twins.agree()


@pytest.mark.parametrize("name", ["flux", "sd3", "wan", "cogvideox"])
def test_an_overflow_is_rescued(name):
    pipe = getattr(tiny_pipelines, name)()
    model, calls = pipe.transformer, []
    hook = model.register_forward_pre_hook(lambda _, *given: calls.append(given), with_kwargs=True)
    latents_of(pipe, 1, guidance_scale=1.0)
    hook.remove()
    inner = next(layer for name, layer in model.named_modules() if name.endswith(("ff.net.0", "ffn.net.0")))
    inner.proj.weight *= 2e5
    args, kwargs = map_tensors(
        lambda tensor: tensor.half() if tensor.dim() > 2 or tensor.shape[:-1] == (1,) else tensor, calls[0]
    )
    model.half()
    upcast = map_tensors(torch.Tensor.float, kwargs)
    expected = copy.deepcopy(model).float()(*args, **upcast)[0]
    with pytest.warns(UserWarning, match="fp32"):
        assert distance(surestep.accelerate(model)(*args, **kwargs)[0], expected) < 5e-3


def test_blocks_that_the_user_compiled_are_left_alone():
    twins = Twins("wan")
    twins.agree()
    first_block(twins.fast).compile(backend="eager")
    twins.agree()
    assert "forward" not in vars(first_block(twins.fast)) and twins.report.blocks_fast == 1


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_the_model_stays_itself(name, tmp_path):
    twins = Twins(name)
    expected = twins.agree()
    twins.fast.save_pretrained(tmp_path)
    saved = CASES[name].cls.from_pretrained(tmp_path)
    copies = copy.deepcopy(twins.fast), pickle.loads(pickle.dumps(twins.fast))
    for model in (saved, *copies):
        assert distance(twins.case.run(model), expected) < 1e-5
    assert [surestep.report(model).fast_calls for model in copies] == [1, 1]
    assert torch.equal(twins.case.run(surestep.restore(twins.fast)), expected)


@pytest.mark.parametrize("speed_up", [surestep.accelerate, compile_pipe])
def test_wan_with_two_transformers_two_loras_group_offload_and_an_fp32_vae(speed_up, device):
    def build(has_loras=True, dtype=torch.bfloat16):
        pipe = tiny_pipelines.wan()
        pipe.text_encoder.to(device, torch.bfloat16).to(dtype)
        pipe.vae.to(device)
        for seed, model in enumerate((pipe.transformer, pipe.transformer_2)):
            if has_loras:
                add_loras(model, seed)
            model.to(torch.bfloat16).to(dtype).enable_group_offload(device, num_blocks_per_group=1)
        return pipe

    def video(pipe):
        # On a single clip, the distances depend on how the CPU at hand rounds bf16.
        return latents_of(pipe, 3, output_type="pt", num_videos_per_prompt=8 if device.type == "cpu" else 1)

    expected, fast = video(build()), speed_up(build())
    actual = video(fast)
    assert distance(actual, expected) < 0.2 * distance(video(build(has_loras=False)), expected)
    if device.type == "cpu":
        exact = video(build(dtype=torch.float32))
        assert distance(actual, exact) <= 1.25 * distance(expected, exact)
    report = surestep.report(fast)
    assert [report.parts[name].fast_calls for name in ("transformer", "transformer_2", "vae")] == [2, 4, 1]
    assert report.blocks_fast == report.blocks_total and not fallbacks_of(report)
