"""`compile_pipe`, its options, and what it saves."""

import warnings
from pathlib import Path

import pytest
import tiny_pipelines
import torch
from tiny_pipelines import draw

import surestep
from onediff.infer_compiler import CompileOptions, DeployableModule, compile, oneflow_compile
from onediff.infer_compiler.backends.nexfort import fallback_to_eager
from onediffx import OneflowCompileOptions, compile_pipe, load_pipe, quantize_pipe, save_pipe
from surestep.utils.metrics import distance
from surestep_onediff import pipelines

NEXFORT = '{"mode": "max-optimize:max-autotune:low-precision:cache-all", "memory_format": "channels_last"}'
EVERY_PART = {"text_encoder", "text_encoder_2", "unet", "vae.encoder", "vae.decoder"}


@pytest.fixture
def pipe(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tiny_pipelines.sdxl()


def compiled_parts(pipe):
    return {name for name, part in pipelines._parts(pipe).items() if isinstance(part, DeployableModule)}


@pytest.mark.parametrize(
    "settings",
    [
        {"options": OneflowCompileOptions(max_cached_graph_size=1), "fuse_qkv_projections": True},
        {"options": CompileOptions(dynamic=False)},
        {"backend": "nexfort", "options": NEXFORT},
        {"backend": "nexfort", "options": {"mode": "O3", "options": {"overrides.conv_benchmark": True}}},
    ],
)
def test_a_compiled_pipeline_keeps_its_images(settings, pipe, assert_fast):
    expected = draw(pipe)
    assert compile_pipe(pipe, **settings) is pipe and compiled_parts(pipe) == EVERY_PART
    assert distance(draw(pipe), expected) < 1e-5
    assert_fast(pipe)


@pytest.mark.parametrize("ignores", [(), ("unet",)])
def test_quantization_outlasts_compiling(ignores, pipe, assert_fast):
    exact = draw(pipe)
    assert quantize_pipe(pipe, "ranks.json", ignores=ignores, quant_type="int8_dynamic") is pipe
    result = draw(compile_pipe(pipe, backend="nexfort"))
    assert_fast(pipe)
    is_rounded = not ignores and surestep.report(pipe).fast_calls > 0
    assert ("stored in FP8" in str(surestep.report(pipe))) == is_rounded == (distance(result, exact) > 1e-5)
    assert distance(result, exact) < 0.05


def test_a_compiled_pipeline_saves_as_a_plain_one(pipe):
    expected = draw(compile_pipe(pipe))
    pipe.save_pretrained("saved")
    assert distance(draw(type(pipe).from_pretrained("saved")), expected) < 1e-5


@pytest.mark.parametrize(
    ("ignores", "left"),
    [
        (["vae"], {"vae.encoder", "vae.decoder"}),
        (["text_encoder", "vae.encoder"], {"text_encoder", "vae.encoder"}),
        (["decoder", "nothing", "image_processor"], set()),
        ("unet", set()),
    ],
)
def test_ignores_follows_onediffs_rule(ignores, left, pipe):
    pipelines._recommend_the_vae.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        draw(compile_pipe(compile_pipe(pipe, ignores=ignores), ignores=ignores))
    report = surestep.report(pipe)
    assert compiled_parts(pipe) == EVERY_PART - left
    if report.fast_calls:
        assert bool(report.parts["vae"].fast_calls) == ("vae.decoder" not in left)
        assert ["half the memory" in str(w.message) for w in caught].count(True) == (ignores == ["vae"])
        assert ("postprocess" in vars(pipe.image_processor)) == ("image_processor" not in ignores)


@pytest.mark.parametrize("first", [False, True])
def test_offloading_may_come_before_or_after(first, pipe, device, assert_fast):
    from accelerate import cpu_offload_with_hook

    expected = draw(pipe.to(device))
    steps = [compile_pipe, lambda pipe: cpu_offload_with_hook(pipe.unet, device)]
    for step in reversed(steps) if first else steps:
        step(pipe)
    assert distance(draw(pipe), expected) < 1e-5 and pipe.unet.device == device
    assert_fast(pipe)


def test_saved_parts_serve_other_weights(pipe, assert_fast):
    save_pipe(compile_pipe(pipe))
    assert list(Path("cached_pipe").iterdir()) == []
    draw(pipe)
    save_pipe(pipe, ignores=["text_encoder"])
    assert {file.name for file in Path("cached_pipe").iterdir()} == {"text_encoder_2", "unet", "vae.decoder"}
    other = tiny_pipelines.sdxl()
    other.unet.conv_in.weight *= 2
    expected = draw(other)
    load_pipe(compile_pipe(other), "nowhere")
    load_pipe(other)
    assert_fast(other.unet)
    assert distance(draw(other), expected) < 1e-5 and distance(draw(pipe), expected) > 1e-3


def test_a_graph_of_real_onediff_gets_a_warning_and_is_kept_if_asked(pipe, assert_fast):
    Path("cached_pipe").mkdir()
    torch.save({"graph": 1}, "cached_pipe/unet")
    expected, theirs = draw(pipe), Path("cached_pipe/unet").read_bytes()
    with pytest.warns(UserWarning, match="another program wrote it"):
        load_pipe(compile_pipe(pipe))
    assert distance(draw(pipe), expected) < 1e-5
    save_pipe(pipe, overwrite=False)
    assert Path("cached_pipe/unet").read_bytes() == theirs
    pipe.unet.save_graph("cached_pipe/unet")
    unet = oneflow_compile(tiny_pipelines.sdxl().unet)
    unet.load_graph("cached_pipe/unet", torch.device("cuda:1"))
    assert_fast(unet)


def test_a_graph_file_is_saved_after_the_first_run_and_replaced_if_damaged(pipe):
    options = OneflowCompileOptions()
    options.graph_file = "graphs/sdxl"
    pipe.unet = oneflow_compile(pipe.unet, options=options)
    draw(pipe)
    (file,) = Path("graphs").iterdir()
    assert pipe.unet.get_graph_file() == "graphs/sdxl" and file.name == "sdxl_UNet2DConditionModel.graph"
    file.write_bytes(b"")
    pipe.unet.set_graph_file("graphs/sdxl")
    with pytest.warns(UserWarning, match="damaged"):
        draw(pipe)
    assert surestep.load_warmup(pipe.unet, file)


def test_use_graph_is_translated_in_every_spelling(pipe, monkeypatch):
    chosen = []
    monkeypatch.setattr(
        surestep, "accelerate", lambda module, graphs, fp8: chosen.append(graphs), raising=False
    )
    oneflow_compile(
        pipe.unet, use_graph=True, options={"size": 9, "debug": -1, "all_dynamic": True}, dynamic=True
    )
    oneflow_compile(pipe.unet, False)
    compile(pipe.unet, options=OneflowCompileOptions(use_graph=False))
    compile(pipe.unet, options=CompileOptions(oneflow=OneflowCompileOptions(use_graph=False)))
    assert chosen == ["auto", False, False, False]


def test_compile_as_a_decorator_and_with_other_backends(pipe):
    assert isinstance(compile(backend="nexfort", options=NEXFORT)(pipe.unet), DeployableModule)
    assert compile(backend="nexfort")(draw) is draw
    assert compile(pipe.unet, backend=lambda module, options: (module, options), options=1) == (pipe.unet, 1)
    assert compiled_parts(compile_pipe(pipe, backend="nexfort", options={"disable": True})) == set()
    for settings, saying in (({"backend": "tensorrt"}, "tensorrt"), ({"options": "{mode"}, "not JSON")):
        with pytest.raises(ValueError, match=saying):
            compile(pipe.unet, **settings)


def test_fallback_to_eager_is_inverted(pipe, assert_fast, request):
    request.addfinalizer(lambda: fallback_to_eager(True))
    fallback_to_eager(False)
    expected = draw(compile_pipe(pipe, backend="nexfort"))
    assert surestep.report(pipe).fast_calls == 0
    fallback_to_eager(True)
    assert distance(draw(pipe), expected) < 1e-5
    assert_fast(pipe)


@pytest.mark.parametrize(("value", "logs"), [("1", True), ("ON", True), ("0", False), ("?", False)])
def test_onediff_debug_logs_the_report(value, logs, pipe, monkeypatch, caplog):
    monkeypatch.setenv("ONEDIFF_DEBUG", value)
    pipe.unet = oneflow_compile(pipe.unet)
    draw(pipe)
    assert caplog.text.count("blocks fast") == logs
