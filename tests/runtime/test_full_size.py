"""Whole pipelines of the real architectures, with random weights, at the sizes that broke others."""

import gc

import pytest
import torch
from tiny_models import noise

import surestep
from surestep.bench.measuring import cap_memory, seconds_of
from surestep.bench.pipelines import build_pipeline
from surestep.bench.workloads import build_call
from surestep.utils.metrics import distance

pytestmark = [pytest.mark.gpu, pytest.mark.large, pytest.mark.filterwarnings("ignore:.*rerun in slices")]
GIB, ROOMY = 2**30, 60


@pytest.fixture(autouse=True)
def cap(monkeypatch):
    """Sets a limit on the GPU's memory, in GiB. Prints the peak, which `pytest -s` shows."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)

    def cap(gib):
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        cap_memory(torch.device("cuda", 0), gib)

    cap(ROOMY)
    yield cap
    print(f"peak {torch.cuda.max_memory_allocated() / GIB:.1f} GiB allocated")
    cap(1000)


def build(name, encoders_gib):
    pipe = build_pipeline(name, torch.device("cuda", 0), torch.float16).target
    # The benchmark's pipelines have no text or image encoders. This takes their room.
    pipe.ballast = torch.empty(int(encoders_gib * GIB), dtype=torch.uint8, device="cuda")
    return surestep.accelerate(pipe, strict=True)


@pytest.fixture
def sdxl():
    return build("sdxl-pipeline", 1.6)


@pytest.fixture
def svd():
    return build("svd-pipeline", 1.2)


def image(pipe, side):
    text, pooled = noise(1, 77, 2048).half().cuda(), noise(1, 1280).half().cuda()
    embeddings = {"prompt_embeds": text, "pooled_prompt_embeds": pooled}
    settings = {"num_inference_steps": 2, "generator": torch.Generator().manual_seed(0), "output_type": "pt"}
    return pipe(**embeddings, height=side, width=side, **settings).images.cpu()


def video(pipe, width, height, frames):
    settings = {"num_inference_steps": 2, "generator": torch.Generator().manual_seed(0), "output_type": "pt"}
    image = noise(1, 3, height, width).sigmoid()
    return pipe(image, height, width, frames, decode_chunk_size=8, **settings).frames.cpu()


def assert_drawn(result, shape, pipe):
    assert result.shape == shape and result.flatten(-2)[..., ::101].float().std(-1).min() > 0.01
    assert surestep.report(pipe).plain_calls == 0


def test_svd_from_small_to_large_and_back(svd):
    small = video(svd, 1024, 576, 25)
    assert_drawn(video(svd, 2400, 1080, 25), (1, 25, 3, 1080, 2400), svd)
    assert torch.equal(video(svd, 1024, 576, 25), small)


def test_sdxl_at_4096(sdxl):
    assert_drawn(image(sdxl, 4096), (1, 3, 4096, 4096), sdxl)


def test_a_decoder_past_two_to_the_31_elements_agrees_with_diffusers(svd, cap):
    latents = noise(8, 4, 135, 300).half().cuda()

    def decode():
        return svd.vae.decode(latents, 8).sample[..., ::7].cpu()

    whole = decode()
    cap(22)
    banded = decode()
    assert "rerun in slices" in str(surestep.report(svd))
    cap(ROOMY)
    surestep.restore(svd)
    expected = decode()
    assert max(distance(whole, expected), distance(banded, expected)) < 1e-2


def test_sdxl_at_2048_under_a_cap_of_22_gib(sdxl, cap):
    cap(22)
    assert_drawn(image(sdxl, 2048), (1, 3, 2048, 2048), sdxl)


def test_svd_at_2400_under_a_cap_of_22_gib(svd, cap):
    cap(22)
    assert_drawn(video(svd, 2400, 1080, 14), (1, 14, 3, 1080, 2400), svd)
    assert "rerun in slices" in str(surestep.report(svd))


def test_a_pipeline_is_usable_after_running_out_under_a_cap(svd, cap):
    cap(10)
    before = video(svd, 512, 256, 8)
    with pytest.raises(torch.OutOfMemoryError):
        video(svd, 2400, 1080, 25)
    assert torch.equal(video(svd, 512, 256, 8), before)


@pytest.mark.parametrize("quantize", ["fp8", "int8"])
def test_flux_in_8_bits_is_resident_in_12_and_a_half_gib(quantize):
    step = build_call("flux-transformer", torch.device("cuda", 0), torch.bfloat16)
    exact = step.result().cpu()
    seconds = seconds_of(
        lambda: surestep.accelerate(step.target, quantize=quantize, strict=True), step.target.device
    )
    results = [step.result().cpu() for _ in range(3)]
    torch.cuda.empty_cache()
    print(f"quantized in {seconds:.1f} s, {torch.cuda.memory_reserved() / GIB:.2f} GiB reserved")
    assert distance(results[2], exact) < 0.2 and torch.cuda.memory_reserved() < 12.5 * GIB


def test_wans_vae_decodes_81_frames_of_720p_untiled_under_a_cap_of_8_gib(cap):
    job = build_call("wan-vae-8gib", torch.device("cuda", 0), torch.float32)
    surestep.accelerate(job.target, strict=True)
    whole = job.run().cpu()
    assert surestep.report(job.target).fallbacks == []
    cap(8)
    for _ in range(2):  # The first call must leave room for the next.
        banded = job.run().cpu()
        assert banded.shape == (1, 3, 81, 720, 1280)
        # Row by row, so that a seam cannot hide in the mean.
        assert max(distance(banded[..., row, :], whole[..., row, :]) for row in range(720)) < 5e-3
    assert "rerun in slices" in str(surestep.report(job.target))
    assert surestep.report(job.target).plain_calls == 0


@pytest.mark.parametrize(("name", "gib"), [("cogvideox-vae", 6), ("ltx2-vae", 4), ("hunyuan-video15-vae", 7)])
def test_other_video_vaes_decode_in_bands_under_a_cap(name, gib, cap):
    job = build_call(name, torch.device("cuda", 0), torch.bfloat16)
    surestep.accelerate(job.target, strict=True)
    whole = job.run().cpu()
    cap(gib)
    assert distance(job.run().cpu(), whole) < 5e-2
    assert "rerun in slices" in str(surestep.report(job.target))


def test_flux_in_fp8_and_its_vae_fit_in_22_gib(cap):
    device = torch.device("cuda", 0)
    step = build_call("flux-transformer", device, torch.bfloat16)
    exact = step.result().cpu()
    surestep.accelerate(step.target, fp8=True, strict=True)
    cap(22)
    decode = build_call("sdxl-vae", device, torch.bfloat16)  # FLUX's differs only in its latent channels.
    surestep.accelerate(decode.target, strict=True)
    print(f"distance {distance(step.result(), exact):.1e}")
    assert distance(step.result(), exact) < 0.2 and decode.run().isfinite().all()
