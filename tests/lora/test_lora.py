"""Merged adapters give diffusers' images, and come off without a trace."""

import json
import os
import random
import shutil

import diffusers
import huggingface_hub
import peft
import pytest
import safetensors.torch
import tiny_pipelines
import torch
from tiny_loras import diffusers_layout, factors_for, has_weights, kohya_layout, peft_layout, weights_of
from tiny_pipelines import draw

import surestep
from surestep import lora
from surestep.utils.metrics import distance


@pytest.fixture
def pipe():
    return tiny_pipelines.sd()


@pytest.mark.parametrize("layout", [kohya_layout, peft_layout, diffusers_layout])
@pytest.mark.parametrize("build", [tiny_pipelines.sd, tiny_pipelines.sdxl])
def test_each_layout_gives_diffusers_images(layout, build, device, tmp_path):
    ours, plain = surestep.accelerate(build().to(device), strict=True), build().to(device)
    safetensors.torch.save_file(layout(plain), path := tmp_path / "风格 a.safetensors")
    bare = draw(ours)
    graphs = surestep.report(ours).graphs_captured
    assert lora.load(ours, path, scale=0.7) == "default_0"
    plain.load_lora_weights(tmp_path, weight_name=path.name, adapter_name="a")
    plain.set_adapters("a", 0.7)
    assert "a" in plain.text_encoder.peft_config
    assert distance(draw(ours), expected := draw(plain)) < 1e-5 and distance(expected, bare) > 1e-2
    lora.activate(ours, [])
    assert torch.equal(draw(ours), bare)
    report = surestep.report(ours)
    assert report.fast_calls and (report.plain_calls, report.fallbacks, report.graphs_captured) == (
        0,
        [],
        graphs,
    )


def test_adapters_stack_switch_and_go(pipe):
    plain = tiny_pipelines.sd()
    for name, settings in {"b": {"seed": 1, "unet_layers": ("to_v", "conv2")}, "a": {"rank": 3}}.items():
        plain.load_lora_weights(peft_layout(pipe, **settings), adapter_name=name)
        lora.load(pipe, peft_layout(pipe, **settings), name, keep_on="cpu")
    assert lora.loaded(pipe) == list(lora.active(pipe)) == ["b", "a"]
    images = []
    for scales in ({"a": 1.0, "b": 1.0}, {"a": -0.5, "b": 2.0}, {"b": 1.0}, {"a": 0.3, "b": 1.5}):
        lora.activate(pipe, scales)
        plain.set_adapters(list(scales), list(scales.values()))
        images.append(draw(plain))
        assert distance(draw(pipe), images[-1]) < 1e-5 and lora.active(pipe) == scales
    assert min(map(distance, images, images[1:])) > 1e-2
    lora.delete(pipe, "a")
    plain.set_adapters("b", 1.5)
    assert distance(draw(pipe), draw(plain)) < 1e-5 and lora.loaded(pipe) == ["b"]


def test_200_switches_in_fp16_leave_the_same_bits_in_the_same_places(pipe, device):
    pipe.to(device, torch.float16)
    base, places = weights_of(pipe), [weight.data_ptr() for weight in pipe.unet.parameters()]
    for seed in range(2):
        lora.load(pipe, kohya_layout(pipe, seed=seed), scale=None)
    assert has_weights(pipe, base)
    choice = random.Random(0)
    for switch in range(200):
        lora.activate(pipe, {f"default_{switch % 2}": choice.uniform(0.1, 2)})
    assert not has_weights(pipe, base)
    lora.delete(pipe)
    assert has_weights(pipe, base) and lora.loaded(pipe) == []
    assert places == [weight.data_ptr() for weight in pipe.unet.parameters()]


def test_an_accelerated_models_weights_keep_their_addresses_and_layouts(pipe):
    def places():
        views = (weight.as_subclass(torch.Tensor) for weight in pipe.unet.parameters())
        return [(view.data_ptr(), view.stride()) for view in views]

    tensors = peft_layout(pipe)
    bare, before = draw(surestep.accelerate(pipe, strict=True)), places()
    assert not pipe.unet.conv_in.weight.as_subclass(torch.Tensor).is_contiguous()
    lora.load(pipe, tensors)
    assert places() == before and distance(draw(pipe), bare) > 1e-2
    lora.delete(pipe)
    assert places() == before and torch.equal(draw(pipe), bare)


@pytest.mark.parametrize("saver", ["diffusers", "peft"])
def test_the_strength_that_peft_recorded_is_applied(saver, pipe, tmp_path):
    plain = tiny_pipelines.sd()
    config = peft.LoraConfig(
        r=4,
        lora_alpha=1,
        alpha_pattern={"attn2.to_v": 6},
        use_rslora=True,
        target_modules=["to_v", "conv1"],
        init_lora_weights=False,
    )
    if saver == "peft":
        peft.get_peft_model(plain.unet, config).save_pretrained(tmp_path)
    else:
        plain.unet.add_adapter(config)
        layers = peft.get_peft_model_state_dict(plain.unet)
        plain.save_lora_weights(tmp_path, layers, unet_lora_adapter_metadata=config.to_dict())
    bare = draw(pipe)
    lora.load(pipe, tmp_path)
    assert distance(draw(pipe), draw(plain)) < 1e-5 and distance(draw(plain), bare) > 1e-2


def test_a_text_encoder_does_not_take_the_unets_strength(pipe, tmp_path):
    tensors = {key: tensor for key, tensor in peft_layout(pipe).items() if key.startswith("text")}
    metadata = {"lora_adapter_metadata": json.dumps({"unet.lora_alpha": 64, "text_encoder.lora_alpha": 2})}
    safetensors.torch.save_file(tensors, tmp_path / "a.safetensors", metadata)
    lora.load(pipe, tmp_path / "a.safetensors")
    lora.load(twin := tiny_pipelines.sd(), tensors)
    assert has_weights(pipe, weights_of(twin)) and not has_weights(pipe, weights_of(tiny_pipelines.sd()))


@pytest.fixture(scope="module")
def adapted_pipe():
    pipe = tiny_pipelines.sd()
    lora.load(pipe, kohya_layout(pipe), "good")
    return pipe


LAST = "unet.up_blocks.0.attentions.0.transformer_blocks.0.attn2.to_k"


@pytest.mark.parametrize(
    ("damage", "saying"),
    [
        ({f"{LAST}.lora_A.weight": torch.ones(2, 768)}, "is it for another model"),
        ({f"{LAST}.lora_A.weight": torch.full((2, 32), torch.nan)}, "NaN"),
        ({f"{LAST}.lora_A.weight": torch.ones(2, 16)}, "is it for another model"),
        ({f"{LAST}.lora_A.weight": torch.ones(3, 32)}, "the ranks 2 and 3"),
        ({f"{LAST}.lora_magnitude_vector": torch.ones(63)}, r"lora_magnitude_vector \[63\]"),
        ({f"{LAST}.dora_scale": torch.ones(1, 31)}, "is it for another model"),
        ({f"{LAST}.hada_w1_a": torch.ones(64)}, "hada_w1_a has no use"),
        ({f"{LAST}.oft_blocks": torch.ones(64)}, "oft_blocks is no LoRA factor"),
        ({"unet.conv_out.weight": torch.ones(4, 32, 3, 3)}, "conv_out.weight is no LoRA factor"),
        ({f"{LAST}.lora_B.bias": torch.ones(64)}, "adds a bias to .*to_k, which has none"),
        ({f"{LAST}.lora_A.other.weight": torch.ones(2, 32)}, "two adapters"),
        (factors_for({LAST.replace(".", "_").replace("unet", "lora_unet"): (64, 32)}), "the same weight"),
        (factors_for({"unet.conv_norm_out": (32, 1)}), "is a GroupNorm"),
        ({"unet.conv_out.lora_A.weight": torch.ones(2, 32, 3, 3)}, "one factor"),
        ({"unet.elsewhere.alpha": torch.tensor(1.0)}, "belongs to none"),
        (b"<html>Sign in</html>", "SafetensorError"),
        (None, "no such file"),
    ],
)
def test_a_bad_file_changes_nothing_and_names_the_cause(damage, saying, adapted_pipe, tmp_path):
    pipe, path = adapted_pipe, tmp_path / "a.safetensors"
    if isinstance(damage, dict):
        safetensors.torch.save_file(peft_layout(pipe) | damage, path)
    elif damage:
        path.write_bytes(damage)
    before = weights_of(pipe)
    with pytest.raises(surestep.SurestepError, match=rf"a\.safetensors.*{saying}"):
        lora.load(pipe, path)
    assert has_weights(pipe, before) and lora.loaded(pipe) == ["good"]


@pytest.mark.parametrize(
    ("change", "saying"),
    [
        (lambda pipe: pipe.fuse_qkv_projections(), "unfuse_qkv_projections"),
        (lambda pipe: pipe.enable_sequential_cpu_offload(device="cpu"), "sequential"),
        (
            lambda pipe: pipe.unet.enable_group_offload(torch.device("cpu"), offload_type="leaf_level"),
            "group",
        ),
        (lambda pipe: pipe.unet.enable_layerwise_casting(torch.float8_e4m3fn), "plain fp16"),
    ],
)
def test_weights_that_the_model_does_not_read_are_refused(change, saying, pipe):
    change(pipe)
    with pytest.raises(surestep.SurestepError, match=saying):
        lora.load(pipe, peft_layout(pipe))
    assert lora.loaded(pipe) == []


def test_mistaken_requests_are_refused(pipe):
    lora.load(pipe, peft_layout(pipe), "a")
    for request, saying in (
        (lambda: lora.load(pipe, peft_layout(pipe), "a"), "already"),
        (lambda: lora.activate(pipe, ["a", "b"]), "no adapter named b; loaded are: a"),
        (lambda: lora.activate(pipe, {"a": float("nan")}), "finite"),
        (lambda: lora.delete(pipe, "b"), "no adapter named b"),
        (lambda: lora.load(pipe, {}), "no factors"),
        (lambda: lora.load(pipe, factors_for({"unet.nowhere": (2, 2)})), "no factors.*unet.nowhere"),
        (lambda: lora.load(pipe, factors_for({"base_model.model.conv_in": (32, 36)})), "adapter_config.json"),
        (lambda: lora.load(pipe, peft_layout(pipe), lora_scale=0.5), "no option lora_scale"),
        (lambda: lora.load(pipe, peft_layout(pipe), load_into_transformer_2=True), "needs a transformer_2"),
        (lambda: lora.load(pipe, peft_layout(pipe), hotswap=True), "name of the adapter to replace: a"),
        (lambda: lora.load(pipe, peft_layout(pipe), scale=float("inf")), "finite"),
        (lambda: lora.load(tiny_pipelines.ddpm(), {}), "no LoRAs for a DDPMPipeline"),
        (lambda: lora.active(pipe.unet), "expected a diffusers pipeline"),
    ):
        with pytest.raises(surestep.SurestepError, match=saying):
            request()
    assert lora.active(pipe) == {"a": 1.0}


def test_the_options_of_load_lora_weights_are_taken(pipe, tmp_path):
    plain, (first, second) = tiny_pipelines.sd(), (peft_layout(pipe, seed=seed) for seed in range(2))
    (tmp_path / "styles").mkdir()
    torch.save(first, tmp_path / "styles" / "a.bin")
    options = {"subfolder": "styles", "weight_name": "a.bin", "local_files_only": True, "token": None}
    assert lora.load(pipe, tmp_path, adapter_name="a", low_cpu_mem_usage=True, **options) == "a"
    lora.load(plain, first, "a")
    assert has_weights(pipe, weights_of(plain))
    lora.load(pipe, second, adapter_name="a", hotswap=True)
    assert not has_weights(pipe, weights_of(plain)) and lora.loaded(pipe) == ["a"]
    lora.delete(plain)
    lora.load(plain, second)
    assert has_weights(pipe, weights_of(plain))


def test_the_file_is_chosen_as_diffusers_does_in_a_folder_and_on_the_hub(pipe, tmp_path, monkeypatch):
    for name in ("optimizer.safetensors", "other.bin", "style.safetensors"):
        (tmp_path / name).write_bytes(b"not a LoRA")
    safetensors.torch.save_file(tensors := peft_layout(pipe), tmp_path / "style.safetensors")
    lora.load(plain := tiny_pipelines.sd(), tensors)
    downloads = []

    def download(repository, name, **options):
        downloads.append((repository, name, options["revision"]))
        return str(tmp_path / name)

    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda *_, **__: os.listdir(tmp_path))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    for source in (tmp_path, "someone/style"):
        lora.load(pipe, source, revision="v2")
        assert has_weights(pipe, weights_of(plain))
        lora.delete(pipe)
    assert downloads == [("someone/style", "style.safetensors", "v2")]
    shutil.copy(tmp_path / "style.safetensors", tmp_path / "copy.safetensors")
    with pytest.warns(UserWarning, match="one of 2 LoRA files"):
        lora.load(pipe, tmp_path)


@pytest.mark.parametrize("setting", [{"init_lora_weights": "pissa_niter_4"}, {"use_qalora": True}])
def test_settings_that_change_what_the_factors_mean_are_refused(setting, pipe, tmp_path):
    metadata = {"lora_adapter_metadata": json.dumps({f"unet.{key}": setting[key] for key in setting})}
    safetensors.torch.save_file(peft_layout(pipe), tmp_path / "a.safetensors", metadata)
    with pytest.raises(surestep.SurestepError, match=f"trained with {min(setting)}"):
        lora.load(pipe, tmp_path)


def test_a_part_that_is_none_is_named(pipe):
    tensors, base = kohya_layout(pipe), weights_of(pipe)
    pipe.text_encoder, encoder = None, pipe.text_encoder
    with pytest.warns(UserWarning, match="also for text_encoder, which is None"):
        lora.load(pipe, tensors)
    pipe.text_encoder = encoder
    assert not has_weights(pipe, base)


@pytest.mark.parametrize("assign", [False, True])
def test_a_checkpoint_loaded_over_a_lora_becomes_the_original(assign, pipe):
    other = tiny_pipelines.sd()
    for weight in other.unet.parameters():
        weight *= 1.1
    lora.load(pipe, peft_layout(pipe), "a")
    pipe.unet.load_state_dict({key: w.clone() for key, w in other.unet.state_dict().items()}, assign=assign)
    with pytest.warns(UserWarning, match="new originals"):
        lora.activate(pipe, {"a": 0.5})
    lora.delete(pipe)
    assert has_weights(pipe, weights_of(other))


@pytest.mark.parametrize("dtypes", [[torch.float16], [torch.bfloat16, torch.float32]])
@pytest.mark.filterwarnings("error:surestep")
def test_a_lora_comes_off_after_a_cast(dtypes, pipe):
    other = tiny_pipelines.sd()
    lora.load(pipe, peft_layout(pipe))
    for dtype in dtypes:
        pipe.to(dtype), other.to(dtype)
    lora.delete(pipe)
    assert has_weights(pipe, weights_of(other))


def test_pipelines_that_share_models_share_adapters(pipe):
    base, other = weights_of(pipe), diffusers.StableDiffusionImg2ImgPipeline(**pipe.components)
    lora.load(pipe, peft_layout(pipe), "a", scale=0.5)
    assert lora.active(other) == {"a": 0.5}
    lora.delete(other)
    assert has_weights(pipe, base) and lora.loaded(pipe) == []


def test_it_merges_beneath_an_adapter_of_diffusers_own(pipe):
    plain, first, second = tiny_pipelines.sd(), peft_layout(pipe), peft_layout(pipe, seed=1)
    for twin in (pipe, plain):
        twin.load_lora_weights(dict(first), adapter_name="a")
    plain.load_lora_weights(dict(second), adapter_name="b")
    plain.set_adapters(["a", "b"])
    before = draw(pipe)
    lora.load(pipe, second)
    assert distance(draw(pipe), draw(plain)) < 1e-5 and distance(draw(plain), before) > 1e-2
