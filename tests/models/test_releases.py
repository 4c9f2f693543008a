"""What differs between releases of diffusers, outside the blocks. `make test-old-stacks` runs this too."""

import copy
import inspect

import diffusers
import peft
import pytest
import tiny_pipelines
import torch
from diffusers.models import attention_dispatch
from tiny_loras import factors_for, pipeline_of
from tiny_models import CASES, Twins, noise

import surestep
from surestep.models import registry
from surestep.parallel import tokens
from surestep.runtime.attachment import engine_of
from surestep.runtime.step_cache import scope
from surestep.utils import support
from surestep.utils.arguments import map_tensors
from surestep.utils.metrics import distance

SMALL = (2, 4, 4)


@pytest.fixture
def pretend(monkeypatch):
    """Only the version changes. The families' files, which may look at it, are imported first."""
    for case in CASES.values():
        registry.spec_of_class(case.cls)

    def pretend(version):
        monkeypatch.setattr("diffusers.__version__", version)
        registry.forget_specs()

    yield pretend
    registry.forget_specs()


def twins_with_loras(name, **options):
    """On every linear layer that takes one, and also where the class has no `add_adapter`."""
    twins = Twins(name, **options)
    for model in (twins.plain, twins.fast):
        layers = [path for path, layer in model.named_modules() if type(layer) is torch.nn.Linear]
        targets = [path for path in layers if not ("motion" in path and "proj_" in path)]
        peft.inject_adapter_in_model(peft.LoraConfig(r=2, lora_alpha=2, target_modules=targets), model)
        for key, weight in model.named_parameters():
            if "lora_" in key:
                weight.copy_(0.2 * noise(*weight.shape))
    return twins


@pytest.mark.parametrize("name", ["sdxl", "controlnet", "animatediff"])
def test_a_lora_scale_reaches_the_layers_that_it_does_in_diffusers(name, device, cpu_graphs):
    """In 0.36 those are a UNet's after its embeddings, and none of the other two models."""
    twins = twins_with_loras(name, device=device, strict=False)
    whole, *others = (twins.agree(SMALL, cross_attention_kwargs={"scale": s}) for s in (1.0, 0.5, 0.0, 2.0))
    is_applied = name == "sdxl" or support.has_diffusers("0.37")
    assert [distance(other, whole) > 1e-3 for other in others] == [is_applied] * 3
    assert twins.report.fast_calls == 4 and (twins.report.graphs_captured == 1 or not is_applied)


def test_a_lora_scale_that_is_passed_by_position(device, cpu_graphs):
    """Only 0.36 applies it."""
    twins, outputs = twins_with_loras("wan", device=device), []
    for scale in (1.0, 0.5, 0.25):
        bound = inspect.signature(twins.case.cls.forward).bind(
            None, **twins.case.inputs(*SMALL), attention_kwargs={"scale": scale}
        )
        bound.apply_defaults()
        args = map_tensors(lambda tensor: tensor.to(device), bound.args[1:])
        expected, result = (model(*args).sample for model in (twins.plain, twins.fast))
        assert distance(result, expected) < 1e-5
        outputs.append(expected)
    assert (distance(outputs[0], outputs[2]) > 1e-3) == (not support.has_diffusers("0.37"))
    assert (twins.report.fast_calls, twins.report.fallbacks) == (3, [])


@pytest.mark.parametrize("name", ["qwen-image", "qwen-image-controlnet"])
def test_qwen_images_padding_counts_as_it_does_in_diffusers(name, device):
    """0.36 attends to it."""
    twins = Twins(name, device)
    apart = distance(twins.agree(SMALL), twins.agree(SMALL, encoder_hidden_states_mask=torch.ones(2, 7)))
    assert (apart > 1e-3) == support.has_diffusers("0.37")
    assert (twins.report.fast_calls, twins.report.fallbacks) == (2, [])


def test_wan_shares_the_attention_among_processes_that_diffusers_does(monkeypatch):
    """0.36 shards the context, so its cross-attention exchanges tokens too."""
    twins, backends, shared = Twins("wan"), attention_dispatch._AttentionBackendRegistry._backends, []
    twins.agree(SMALL)
    native = backends["native"]
    config = diffusers.ParallelConfig(diffusers.ContextParallelConfig(ulysses_degree=2))

    def attend(_parallel_config=None, **arguments):
        return native(**arguments) * (1 if _parallel_config is None else shared.append(True) or 2)

    monkeypatch.setitem(backends, "native", attend)
    for model in (twins.plain, twins.fast):
        for processor in model.attn_processors.values():
            processor._parallel_config = config
    twins.agree(SMALL)
    assert len(shared) == (4 if support.has_diffusers("0.37") else 8) and twins.report.fast_calls == 2


def test_vaces_fused_projections_are_read_as_diffusers_reads_them(device):
    """0.36 fuses its cross-attention as if it were self-attention."""

    def fuse(model):
        model.fuse_qkv_projections()
        for key, weight in model.named_parameters():
            if "qkv" in key or "_kv" in key:
                weight.mul_(1.5)

    twins = Twins("wan-vace", device, strict=support.has_diffusers("0.37"))
    twins.follow(fuse, size=SMALL)
    assert twins.report.plain_calls == 0


def test_a_pipeline_is_loaded_in_the_dtype_asked_for(tmp_path):
    tiny_pipelines.ddpm().save_pretrained(tmp_path)
    pipe = diffusers.DDPMPipeline.from_pretrained(tmp_path, **support.dtype_keyword(torch.bfloat16))
    assert pipe.unet.dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("version", "expected"),
    [
        ("0.37.1", False),
        ("0.38.0.dev0", False),
        ("0.38.0", True),
        ("0.38.1.dev0", True),
        ("1.0.0.dev0", True),
    ],
)
def test_a_development_version_counts_as_the_release_before(version, expected, pretend):
    pretend(version)
    assert support.has_diffusers("0.38") == expected


@pytest.fixture
def needs_newer(monkeypatch):
    def needs_newer(class_name):
        entries = [
            entry._replace(oldest="99.0") if entry.class_name == class_name else entry
            for entry in registry.ENTRIES
        ]
        monkeypatch.setattr(registry, "ENTRIES", entries)
        registry.forget_specs()
        return f"diffusers {diffusers.__version__} is older than 99.0"

    yield needs_newer
    registry.forget_specs()


def test_a_transformer_that_needs_a_newer_release_takes_the_generic_path(needs_newer, uncompiled):
    cause, case = needs_newer("WanTransformer3DModel"), CASES["wan"]
    models = torch.nn.ModuleDict({"wan": case.build(), "sd3": CASES["sd3"].build()})
    expected = case.run(models["wan"], SMALL)
    with pytest.warns(UserWarning, match=f"wan has no rewrite and is compiled, since {cause}") as caught:
        surestep.accelerate(models, step_cache=2)
    assert "sd3" not in str(caught[0].message) and not tokens.can_shard(models["wan"])
    with scope.generation():
        assert torch.equal(case.run(models["wan"], SMALL), expected)
        case.run(models["wan"], SMALL, timestep=torch.full((2,), 400))
    assert engine_of(models["wan"]).stats.cached_calls == 1
    assert f"no rewrite for WanTransformer3DModel, since {cause}" in str(surestep.report(models))


@pytest.mark.parametrize(
    ("name", "class_name"), [("sd15", "UNet2DConditionModel"), ("wan-vae-decode", "AutoencoderKLWan")]
)
def test_any_other_model_that_needs_a_newer_release_runs_diffusers_code(name, class_name, needs_newer):
    cause = needs_newer(class_name)
    with pytest.warns(UserWarning, match=f"gets no speed-up, since .*{cause}"):
        twins = Twins(name, strict=False)
    assert torch.equal(twins.case.run(twins.fast, SMALL), twins.case.run(twins.plain, SMALL))
    (fallback,) = twins.report.fallbacks
    assert cause in fallback.reason and twins.report.fast_calls == 0


def test_the_doctor_names_a_family_that_needs_a_newer_release(needs_newer, command, monkeypatch):
    monkeypatch.setattr("surestep.cli.doctor._print_checks", lambda device: True)
    cause = needs_newer("ChromaTransformer2DModel")
    status, output, _ = command("doctor")
    assert status == 0 and f"ChromaTransformer2DModel has no rewrite, since {cause}" in output
    assert "FluxTransformer2DModel" not in output


@pytest.mark.parametrize("version", ["0.36.0", f"{support.NEWEST_DIFFUSERS}.0"])
def test_a_lora_that_an_older_release_cannot_convert_suggests_an_upgrade(version, pretend):
    pipe = pipeline_of(diffusers.WanPipeline, transformer=CASES["wan"].build())
    pretend(version)
    with pytest.raises(surestep.SurestepError, match="cannot load a LoRA") as caught:
        surestep.lora.load(pipe, factors_for({"diffusion_model.nowhere": (8, 8)}))
    assert ("diffusers 0.36.0 knows fewer layouts" in str(caught.value)) == (version == "0.36.0")


def test_tokens_are_not_sharded_on_a_release_that_cannot(pretend):
    pretend("0.40.0")
    with pytest.raises(surestep.SurestepError, match=r"0\.40\.0 is older than 0\.41; upgrade diffusers"):
        tokens.shard(CASES["flux"].build())


def test_a_newer_release_keeps_the_probes_and_is_named(pretend, unchecked, command, monkeypatch):
    monkeypatch.setattr("surestep.cli.doctor._print_checks", lambda device: True)
    pretend(f"{support.NEWEST_DIFFUSERS}.9")
    twins, note = Twins("wan", strict=False), "diffusers 1.0.0.dev0 is newer than"
    assert "is newer than" not in str(twins.report)
    pretend("1.0.0.dev0")
    twins.agree(SMALL)
    assert (twins.report.fast_calls, twins.report.fallbacks) == (1, [])
    assert str(twins.report).count(note) == command("doctor")[1].count(note) == 1

    # A change in the library's own code, which only a probe can see.
    monkeypatch.setattr("surestep.runtime.guards.probe._verdicts", {})
    monkeypatch.setattr("surestep.runtime.guards.opaque.is_from_library", lambda function: True)
    own = (block := type(twins.plain.blocks[0])).forward
    monkeypatch.setattr(block, "forward", lambda *args, **kwargs: 2 * own(*args, **kwargs))
    twins.fast = surestep.accelerate(copy.deepcopy(twins.plain))
    with pytest.warns(UserWarning, match="on a probe"):
        twins.agree(SMALL)
