"""Z-Image, whose samples come in lists."""

import copy

import diffusers
import pytest
import torch
from diffusers.models.transformers import transformer_z_image as source
from tiny_loras import pipeline_of
from tiny_models import CASES, Twins, add_lora, noise, seeded

import surestep
from surestep import ops
from surestep.runtime.executors import rewritten, staging
from surestep.utils.arguments import map_tensors
from surestep.utils.metrics import distance
from surestep.weights.packing import packed

SMALL = (2, 4, 4)
GRID = source.ZImageTransformer2DModel.create_coordinate_grid


def build(device):
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    pipe = pipeline_of(diffusers.ZImagePipeline, scheduler=scheduler, transformer=CASES["z-image"].build())
    pipe.set_progress_bar_config(disable=True)
    return pipe.to(device)


def generate(pipe, **changes):
    """Two prompts of unequal lengths, with CFG."""
    settings = {
        "prompt_embeds": [noise(words, 24).to(pipe.device) for words in (7, 40)],
        "negative_prompt_embeds": [noise(3, 24).to(pipe.device)] * 2,
        "height": 64,
        "width": 96,
        "num_inference_steps": 4,
        "output_type": "latent",
    }
    return pipe(**settings | changes, generator=torch.Generator().manual_seed(0)).images


def assert_fast(model, calls):
    report = surestep.report(model)
    assert (report.fast_calls, report.plain_calls, report.fallbacks) == (calls, 0, [])
    assert report.blocks_fast == report.blocks_total > 0


@pytest.mark.diffusers("0.42")
def test_the_pipeline_with_a_lora_is_fast_and_scanned_once(device, cpu_graphs, monkeypatch):
    plain = build(device)
    add_lora(plain.transformer)
    fast = surestep.accelerate(copy.deepcopy(plain), strict=True)
    scale = {"joint_attention_kwargs": {"scale": 0.5}}
    expected = generate(plain, **scale)
    assert distance(generate(fast, **scale), expected) < 1e-5 < distance(generate(plain), expected) / 100
    monkeypatch.setattr(rewritten, "RewriteScan", lambda *_: pytest.fail("scanned again"))
    assert distance(generate(fast, guidance_scale=0.0), generate(plain, guidance_scale=0.0)) < 1e-5
    assert_fast(fast, calls=8)


def test_the_step_cache_follows_a_batch_that_shrinks(device):
    """CFG ends after the first step, so the second has nothing to draw on."""
    fast = surestep.accelerate(build(device), strict=True, step_cache=2)
    assert generate(fast, cfg_truncation=0.1).isfinite().all()
    assert_fast(fast, calls=3)


def test_samples_of_different_sizes_and_timesteps(device, cpu_graphs):
    twins = Twins("z-image", device)
    twins.agree(SMALL, x=[noise(4, 1, 4, 6), noise(4, 1, 12, 14)], t=torch.tensor([0.25, 0.75]))
    assert_fast(twins.fast, calls=1)


@pytest.mark.diffusers("0.37")
def test_a_controlnets_residuals(device):
    twins = Twins("z-image", device)
    before = twins.agree(SMALL)
    assert distance(twins.agree(SMALL, controlnet_block_samples={0: noise(2, 96, 48)}), before) > 0.01
    assert_fast(twins.fast, calls=2)


@pytest.mark.diffusers("0.37")
def test_the_controlnet_pipeline_whose_models_share_layers(device, cpu_graphs, uncompiled):
    settings = {name: CASES["z-image"].settings[name] for name in ("dim", "n_heads", "n_kv_heads")}
    places = {"control_layers_places": [0, 1], "control_in_dim": 4, "n_refiner_layers": 1}
    vae = CASES["vae-decode"]
    plain = pipeline_of(
        diffusers.ZImageControlNetPipeline,
        **build("cpu").components | {"vae": seeded(vae.cls, **vae.settings | {"shift_factor": 0.0})},
        controlnet=seeded(diffusers.ZImageControlNetModel, **settings, **places),
    ).to(device)
    plain.set_progress_bar_config(disable=True)
    fast = surestep.accelerate(copy.deepcopy(plain), strict=True)
    control = {
        "control_image": noise(2, 3, 16, 16).sigmoid(),
        "height": 16,
        "width": 16,
        "guidance_scale": 0.0,
    }
    expected = generate(plain, **control)
    assert distance(generate(fast, **control), expected) < 1e-5
    assert distance(generate(plain, **control, controlnet_conditioning_scale=0.0), expected) > 1e-3
    assert_fast(fast.transformer, calls=4)
    assert surestep.report(fast.transformer).graphs_captured == 1


def prompts(*lengths):
    return {"cap_feats": [noise(words, 24) for words in lengths]}


def test_one_graph_serves_all_prompts_of_a_padded_length(device, cpu_graphs):
    twins = Twins("z-image", device)
    first, *others = (
        twins.agree(SMALL, **prompts(*words)) for words in ((7, 40), (7, 33), (32, 64), (1, 50))
    )
    assert all(distance(other, first) > 1e-3 for other in others)
    assert twins.report.graphs_captured == 1
    twins.agree(SMALL, calls=3, **prompts(40, 7))
    assert twins.report.graphs_captured == 2
    assert_fast(twins.fast, calls=7)


@pytest.mark.diffusers("0.37")
@pytest.mark.parametrize("size", [(1, 8, 16), (3, 6, 10)])  # The first has no padding.
def test_a_graph_follows_a_controlnets_residuals(size, device, cpu_graphs):
    twins, shape = Twins("z-image", device), (size[0], 64 if size[0] == 1 else 96, 48)
    first, *_, last = (
        twins.agree(size, controlnet_block_samples={1: noise(*shape, seed=seed)}) for seed in range(3)
    )
    assert distance(last, first) > 0.01 and twins.report.graphs_captured == 1


def test_other_patch_sizes_and_several_frames(device, cpu_graphs, monkeypatch):
    case = CASES["z-image"]
    patches = {"all_patch_size": (2, 3), "all_f_patch_size": (1, 2)}
    monkeypatch.setitem(CASES, "z-image", case._replace(settings=case.settings | patches))
    twins = Twins("z-image", device)
    twins.agree(SMALL, calls=3, x=list(noise(2, 4, 4, 6, 9)), patch_size=3, f_patch_size=2)
    assert twins.report.graphs_captured == 1


def test_unequal_prompts_need_no_mask(device, monkeypatch):
    twins = Twins("z-image", device)
    twins.agree(SMALL)  # The probe takes a mask.
    monkeypatch.setattr(ops, "masked_attention", lambda *_: pytest.fail("took a mask"))
    twins.agree(SMALL)
    assert_fast(twins.fast, calls=2)


def new_rope_tables(model):
    model.rope_embedder.theta, model.rope_embedder.freqs_cis = 3.0, None


def own_rope_embedder(model):
    class Reversed(source.RopeEmbedder):
        def __call__(self, ids):
            return super().__call__(ids).conj().resolve_conj()

    model.rope_embedder.__class__ = Reversed


def subclass(model):
    class Flipping(type(model)):
        def unpatchify(self, *args):
            return [image.flip(-1) for image in super().unpatchify(*args)]

    model.__class__ = Flipping


@pytest.mark.parametrize(
    "change",
    [
        new_rope_tables,
        own_rope_embedder,
        subclass,
        lambda model: setattr(model, "t_scale", 500.0),
        lambda model: model.cap_pad_token.data.add_(noise(1, 48).to(model.device)),
        lambda model: model.x_pad_token.data.add_(noise(1, 48).to(model.device)),
        lambda model: setattr(model, "create_coordinate_grid", lambda *a, **k: GRID(*a, **k) // 2),
        # diffusers hands this layer all prompts' tokens as one matrix.
        lambda model: model.cap_embedder.register_forward_hook(lambda *given: given[2].flip(0)),
    ],
)
def test_a_change_around_the_blocks_takes_effect(change, device, cpu_graphs):
    twins = Twins("z-image", device, strict=False)
    twins.follow(change, size=SMALL)
    assert twins.report.graphs_captured and twins.report.plain_calls == 0


@pytest.mark.parametrize(
    ("cls", "name"), [(source.RopeEmbedder, "__call__"), (source.ZImageTransformer2DModel, "unpatchify")]
)
def test_a_method_that_is_replaced_in_its_class_is_called(cls, name, device, cpu_graphs, monkeypatch):
    twins, own = Twins("z-image", device), getattr(cls, name)
    before = twins.agree(SMALL, calls=3)
    monkeypatch.setattr(cls, name, lambda *args: map_tensors(lambda each: 2 * each, own(*args)))
    assert distance(twins.agree(SMALL, calls=2), before) > 1e-3
    assert_fast(twins.fast, calls=5)


def test_a_release_that_places_tokens_otherwise_keeps_its_forward(device, cpu_graphs, unchecked, monkeypatch):
    grid = staticmethod(lambda *args, **kwargs: GRID(*args, **kwargs) // 2)
    monkeypatch.setattr(source.ZImageTransformer2DModel, "create_coordinate_grid", grid)
    monkeypatch.setattr(staging, "is_from_library", lambda _: True)
    twins = Twins("z-image", device, strict=False)
    with pytest.warns(UserWarning, match="ZImageTransformer2DModel differs"):
        twins.agree(SMALL, calls=3)
    assert "keeps its own forward" in str(twins.report)
    assert (twins.report.graphs_captured, twins.report.fast_calls) == (0, 3)


@pytest.mark.diffusers("0.37")
def test_omni_follows_its_noise_mask(device, cpu_graphs):
    twins = Twins("z-image-omni", device)
    assert distance(twins.agree(SMALL, image_noise_mask=[[0, 1], [1, 0]]), twins.agree(SMALL)) > 1e-3
    assert_fast(twins.fast, calls=2)


def test_the_packed_feed_forward_follows_its_weights(device):
    twins = Twins("z-image", device)
    twins.follow(lambda model: model.layers[0].feed_forward.w3.weight.data.neg_(), size=SMALL)
    ff = twins.fast.layers[0].feed_forward
    assert packed([ff.w1.weight, ff.w3.weight]) is not None


def test_fused_projections_are_not_read(device):
    def fuse_then_change(model):
        attn = model.layers[0].attention
        attn.fuse_projections()
        attn.to_v.weight.neg_()

    twins = Twins("z-image", device, strict=False)
    twins.follow(fuse_then_change, size=SMALL)
    assert "has fused projections" in str(twins.report)


def test_an_oom_slices_the_feed_forwards(device, monkeypatch):
    twins, own = Twins("z-image", device), ops.swiglu
    twins.agree(SMALL)

    def in_little_room(gate, *rest):
        if gate.shape[1] > 8:
            raise torch.OutOfMemoryError("no room")
        return own(gate, *rest)

    monkeypatch.setattr(ops, "swiglu", in_little_room)
    with pytest.warns(UserWarning, match="in slices"):
        twins.agree(SMALL)


def test_it_runs_on_our_kernels(kernel_device, launches, monkeypatch):
    if kernel_device.type == "cpu":  # Interpreted, every token takes its time.
        monkeypatch.setattr("surestep.runtime.guards.probe.failing", lambda *_: {})
        monkeypatch.setattr("diffusers.models.transformers.transformer_z_image.SEQ_MULTI_OF", 2)
    twins = Twins("z-image", kernel_device, torch.float16)
    twins.agree((2, 2, 4), cap_feats=[noise(1, 24), noise(3, 24)])
    assert {"rms_norm", "head_norm", "swiglu"} <= set(launches)
    assert_fast(twins.fast, calls=1)
