import json
import multiprocessing
from dataclasses import replace
from pathlib import Path

import pytest
import tiny_pipelines
import torch
from child_processes import quick_context, serve_small_benchmark

import surestep
from surestep.bench import catalogue, extras, models, training, workloads
from surestep.bench.catalogue import TRAINING, peers_of
from surestep.bench.measuring import build_job, steady_state_metrics
from surestep.bench.methods import apply_method
from surestep.bench.models import build_model, default_dtype, noise
from surestep.bench.streaming import StreamingBenchmark
from surestep.bench.switching import SwitchingBenchmark
from surestep.bench.tables import describe_workload
from surestep.bench.worker import Worker, _benchmark_class
from surestep.bench.workloads import build_call
from surestep.utils.metrics import distance


@pytest.fixture
def forked_workers(monkeypatch):
    monkeypatch.setattr(multiprocessing, "get_context", lambda method: quick_context())
    monkeypatch.setattr("surestep.bench.worker._serve", serve_small_benchmark)


@pytest.fixture
def tiny_architectures(monkeypatch):
    """The small workloads, made smaller still."""
    tiny = {
        "sd15-unet": {"block_out_channels": [32] * 4, "attention_head_dim": 2, "layers_per_block": 1},
        "sdxl-vae": {"block_out_channels": [32] * 4, "layers_per_block": 1},
        "cogvideox-vae": {"block_out_channels": [8] * 4, "layers_per_block": 1, "norm_num_groups": 2},
        "wan-vae": {"base_dim": 4, "num_res_blocks": 1},
    }
    monkeypatch.setattr(models, "_SMALL", models._SMALL | tiny)


@pytest.fixture
def shallow_architectures(monkeypatch):
    """Repeated layers do not change a shape, and each is slow on the meta device."""
    depths = {
        "sdxl-unet": {"transformer_layers_per_block": 1, "layers_per_block": 1},
        "cogvideox-vae": {"layers_per_block": 1},
        "wan-vae": {"num_res_blocks": 1},
        "flux-transformer": {"num_layers": 1, "num_single_layers": 1},
        "wan-transformer": {"num_layers": 1},
        "wan-vace-transformer": {"num_layers": 1, "vace_layers": [0]},
        "qwen-image-transformer": {"num_layers": 1},
        "flux2-klein-transformer": {"num_layers": 1, "num_single_layers": 1},
        "ltx2-transformer": {"num_layers": 1},
        "sana-transformer": {"num_layers": 1},
        "pixart-transformer": {"num_layers": 1},
        "ltx2-vae": {"layers_per_block": [1] * 5, "decoder_layers_per_block": [1] * 4},
    }
    for name, depth in depths.items():
        architecture = models._ARCHITECTURES[name]
        monkeypatch.setitem(architecture, "config", architecture["config"] | depth)


@pytest.mark.parametrize("is_large", [False, True])
def test_a_small_workload_is_measured_beside_eager(is_large, command, monkeypatch, forked_workers):
    monkeypatch.setattr("surestep.bench.runner.LARGE", ["small-sd-vae"] * is_large)
    status, output, _ = command(
        "bench", "small-sd-vae", "--against", "eager", "--profile", "--json", "out.json"
    )
    results = json.loads(Path("out.json").read_text())
    ours, eager = (results["workloads"]["small-sd-vae"][method] for method in ("surestep", "eager"))
    assert (status, results["format"]) == (0, 1)
    assert 0 < ours["distance"] <= max(1e-5, 1.25 * eager["distance"])
    assert ours["new_size_kernels"] == 0 and ours["profile"] and ours["warm_first_call_s"] > 0
    assert f"{eager['ms'] / ours['ms']:.2f}×" in output


def test_the_step_cache_is_a_peer_of_whole_pipelines():
    assert [peers_of(name, ["step-cache"]) for name in ("svd-pipeline", "svd-unet")] == [["step-cache"], []]
    apply_method("step-cache", pipe := tiny_pipelines.sdxl(), strict=True)
    tiny_pipelines.draw(pipe)
    assert "calls from the step cache: 1" in str(surestep.report(pipe))


class WorkerInThisProcess:
    def __init__(self, workload, device, caches):
        self._benchmark = _benchmark_class(workload)(workload, device)

    @torch.enable_grad()
    def ask(self, request, *args):
        return getattr(self._benchmark, request)(*args)

    def close(self):
        pass


def test_training_is_measured_beside_diffusers_where_that_has_the_loss(
    command, monkeypatch, tiny_architectures
):
    def with_one_repeat(work, device, repeats):
        return steady_state_metrics(work, device, repeats=1)

    names = ("small-train-l1-kl", "small-train", "small-train-wan", "small-train-sd")
    for name in names:
        monkeypatch.setitem(
            TRAINING, name, TRAINING[name]._replace(frames=min(9, TRAINING[name].frames), side=16)
        )
    monkeypatch.setattr(training, "_FULL_LOSS", replace(training._FULL_LOSS, disc_num_layers=2))
    monkeypatch.setattr("surestep.bench.runner.Worker", WorkerInThisProcess)
    monkeypatch.setattr("surestep.bench.training.steady_state_metrics", with_one_repeat)
    status, output, _ = command("bench", *names, "--json", "out.json")
    results = json.loads(Path("out.json").read_text())["workloads"]
    assert status == 0 and [list(methods) for methods in results.values()] == [
        ["surestep", "eager"],
        ["surestep"],
        ["surestep", "eager"],
        ["surestep", "eager"],
    ]
    for name in ("small-train-l1-kl", "small-train-wan", "small-train-sd"):
        ours, eager = results[name].values()
        assert f"{eager['ms'] / ours['ms']:.2f}×" in output


@pytest.mark.parametrize("method", ["surestep", "eager"])
def test_each_timed_switch_changes_the_weights(method, monkeypatch, tiny_architectures):
    def observe(work, device, repeats):
        for _ in range(3):
            work()
            layer = built[0].mid_block.attentions[0].transformer_blocks[0].attn1.to_q
            seen.append(layer.weight.clone())

    def build(*args):
        built.append(build_model(*args))
        return built[-1]

    built, seen = [], []
    monkeypatch.setattr("surestep.bench.switching.build_model", build)
    monkeypatch.setattr("surestep.bench.switching.steady_state_metrics", observe)
    SwitchingBenchmark("small-lora-switch", "cpu").measure(method)
    assert distance(seen[2], seen[0]) < 1e-5 and distance(seen[1], seen[0]) > 1e-3


@pytest.mark.parametrize(
    ("extend", "is_known"),
    [
        (extras.with_lora, True),
        (extras.with_controlnet, True),
        (extras.with_processor, False),
        (extras.with_hook, False),
    ],
)
def test_an_extra_moves_the_output_and_surestep_follows(extend, is_known, device):
    unet = tiny_pipelines.sd().unet.to(device)
    sample, text = (noise(shape, device, torch.float32) for shape in [(2, 4, 8, 8), (2, 7, 32)])
    conditions = {"timestep": 500, "encoder_hidden_states": text, "return_dict": False}
    (bare,) = unet(sample, **conditions)
    target, denoise = extend(unet)
    (plain,) = denoise(sample, **conditions)
    apply_method("surestep", target, strict=is_known)
    assert distance(denoise(sample, **conditions)[0], plain) < 1e-5 < 1e-3 < distance(plain, bare)
    assert surestep.report(target).fast_calls and not surestep.report(target).plain_calls


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("sdxl-lora", (2, 4, 128, 128)),
        ("sdxl-controlnet", (2, 4, 128, 128)),
        ("cogvideox-vae", (1, 3, 49, 480, 720)),
        ("wan-vae", (1, 3, 81, 480, 832)),
        ("flux-transformer", (1, 4096, 64)),
        ("wan-transformer", (1, 16, 21, 60, 104)),
        ("wan-vace-transformer", (1, 16, 21, 60, 104)),
        ("qwen-image-transformer", (1, 4096, 64)),
        ("flux2-klein-transformer", (1, 4096, 128)),
        ("ltx2-transformer", (2 * (6144 + 126) * 128,)),
        ("sana-transformer", (2, 32, 32, 32)),
        ("pixart-transformer", (2, 8, 128, 128)),
        ("ltx2-vae", (1, 3, 121, 512, 768)),
        ("clip-text", (1, 77, 1280)),
        ("t5-text", (1, 512, 4096)),
    ],
)
def test_a_workload_has_its_stated_size(name, shape, shallow_architectures):
    assert build_job(name, torch.device("meta"), torch.float32).result().shape == shape


@pytest.fixture
def own_recompile_limit():
    """The compile peer raises it for its whole process."""
    with torch._dynamo.config.patch(recompile_limit=torch._dynamo.config.recompile_limit):
        yield


@pytest.mark.parametrize(
    "name",
    [
        name
        for name, entry in models._ARCHITECTURES.items()
        if "dtype" in entry and name in catalogue.WORKLOADS
    ],
)
def test_the_compile_peer_runs_in_bf16(name, uncompiled, own_recompile_limit, monkeypatch):
    if name.endswith("vae"):  # Few CPUs have fast convolutions in bf16.
        shape = workloads._SHAPES[f"small-{name}"]
        monkeypatch.setitem(
            workloads._SHAPES, f"small-{name}", shape._replace(leading=(*shape.leading[:2], 2), size=(2, 2))
        )
    cpu = torch.device("cpu")
    assert default_dtype(torch.device("cuda"), name) == torch.bfloat16
    reference, job = (build_call(f"small-{name}", cpu, dtype) for dtype in (torch.float32, torch.bfloat16))
    apply_method("compile", job.target, strict=True)
    assert any(module._compiled_call_impl or "forward" in vars(module) for module in job.target.modules())
    assert 0 < distance(job.result(), reference.result()) < 0.05


@pytest.mark.parametrize("name", models._TOO_LARGE_FOR_FP32)
def test_a_reference_that_upcasts_block_by_block_is_exact(name, monkeypatch):
    monkeypatch.setattr(models, "default_dtype", lambda *_: torch.bfloat16)
    lean = build_call(f"small-{name}", torch.device("cpu"), torch.float32)
    monkeypatch.setattr(models, "_TOO_LARGE_FOR_FP32", ())
    whole = build_call(f"small-{name}", torch.device("cpu"), torch.float32)
    assert torch.equal(lean.result(), whole.result())
    assert {weight.dtype for weight in lean.target.transformer_blocks.parameters()} == {torch.bfloat16}


def test_an_fp32_workload_ignores_the_default_dtype():
    assert build_call("small-wan-vae-fp32", torch.device("meta"), torch.float16).target.dtype == torch.float32


def test_a_model_has_the_dtypes_that_loading_gives_it(tmp_path):
    built = build_model("wan-transformer", torch.device("cpu"), torch.bfloat16, small=True)
    built.save_pretrained(tmp_path)
    loaded = type(built).from_pretrained(tmp_path, dtype=torch.bfloat16)
    ours, theirs = ([item.dtype for item in (*one.parameters(), *one.buffers())] for one in (built, loaded))
    assert ours == theirs and set(ours) == {torch.bfloat16, torch.float32}


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("sdxl", "unknown workload sdxl"),
        ("small --against tensorrt", "tensorrt"),
        ("small --json no/out.json", "no folder"),
    ],
)
def test_a_bad_request_gets_one_line(argv, message, assert_refused):
    assert_refused("bench", *argv.split(), saying=message)


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("sd15-unet", 859_520_964),
        ("sdxl-unet", 2_567_463_684),
        ("sdxl-vae", 83_653_863),
        ("svd-unet", 1_524_623_082),
        ("svd-vae", 97_742_847),
        ("cogvideox-vae", 215_583_907),
        ("wan-vae", 126_892_531),
        ("flux-transformer", 11_901_408_320),
        ("wan-transformer", 1_418_996_800),
        ("wan-vace-transformer", 2_153_972_032),
        ("qwen-image-transformer", 20_430_401_088),
        ("z-image-transformer", 6_154_908_736),
        ("flux2-klein-transformer", 3_875_544_576),
        ("hunyuan-video15-transformer", 8_326_608_160),
    ],
)
def test_architectures_have_the_published_models_sizes(name, parameters):
    model = build_model(name, torch.device("meta"), torch.float32)
    assert sum(weight.numel() for weight in model.parameters()) == parameters


def test_a_failed_method_is_shown_beside_the_others(tmp_path, forked_workers):
    worker = Worker("no-such-workload", "cpu", tmp_path)
    failure = worker.ask("start", "compile")
    assert worker.ask("resize") == failure
    worker.close()
    table = describe_workload("some", {"surestep": {"ms": 2.0}, "eager": {"ms": 5.0}, "compile": failure})
    assert "2.50×" in table and "compile failed: KeyError" in table


def test_streaming_and_its_peers_make_the_same_image(simulated_gpu):
    methods = ("surestep", *catalogue.peers_of("small-flux-image", ["eager"]))
    figures = {method: StreamingBenchmark("small-flux-image", "cpu").measure(method) for method in methods}
    assert simulated_gpu.uploaded and all(metrics["ms"] > 0 for metrics in figures.values())
    assert "equals the resident" in describe_workload("small-flux-image", figures)


def test_a_users_own_pipeline_gives_a_table_to_paste(command, assert_refused, forked_workers, tmp_path):
    tiny_pipelines.ddpm().save_pretrained(folder := tmp_path / "mine")
    options = "--model", folder, "--steps", 6, "--count", 2, "--against", "step-cache,eager"
    status, output, _ = command("bench", *options, "--json", "out.json")
    methods = json.loads(Path("out.json").read_text())["workloads"]["mine"]
    assert status == 0 and list(methods) == ["eager", "surestep", "step-cache"]
    assert methods["surestep"]["psnr"] > 60 > methods["step-cache"]["psnr"]
    assert "DDIMPipeline, 2 × " in output and "6 steps" in output and str(tmp_path) not in output
    assert f"| eager | {methods['eager']['ms'] / 1000:.2f} | 1.00× |" in output
    assert_refused("bench", "--model", folder, "--prompt", "a cat", saying="takes no --prompt")
    assert_refused("bench", "small", "--model", folder, saying="leave out the workloads")
    assert_refused("bench", "--steps", 3, saying="give --model")
