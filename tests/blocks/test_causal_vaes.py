"""The VAEs of CogVideoX, Wan and Qwen-Image, whose chunks hand frames on to each other."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from diffusers.models.autoencoders.vae import DecoderOutput
from tiny_models import CASES, CAUSAL_VAES, Twins, noise

import surestep
from onediff.infer_compiler import oneflow_compile
from surestep import ops
from surestep.models import cogvideox_vae
from surestep.runtime.guards import probe
from surestep.utils.metrics import distance

DECODERS = ["cogvideox-vae-decode", "wan-vae-decode"]
SMALL = (1, 4, 4)


def assert_all_fast(twins):
    report = twins.report
    assert (report.plain_calls, report.fallbacks, report.blocks_fast) == (0, [], report.blocks_total)


@pytest.mark.parametrize("name", CAUSAL_VAES)
def test_any_number_of_frames(name, device):
    twins = Twins(name, device, graphs=True)
    ((key, tensor),) = twins.case.inputs(*SMALL).items()
    for frames in (1, 2, 4, 5) if key == "z" else (1, 5, 8, 18):
        twins.agree(**{key: noise(*tensor.shape[:2], frames, *tensor.shape[3:])})
    assert_all_fast(twins)


@pytest.mark.parametrize("name", CAUSAL_VAES)
def test_tiling_and_slicing(name, device):
    def tile(vae):
        vae.enable_slicing()
        side = 48 if "cog" in name else 32
        vae.enable_tiling(side, side, *((0.5, 0.5) if "cog" in name else (16, 16)))

    twins, size = Twins(name, device), (2, 6, 20)
    before = twins.agree(size)
    tile(twins.plain)
    tile(twins.fast)
    after = twins.agree(size)
    assert after.shape != before.shape or distance(after, before) > 1e-3
    assert_all_fast(twins)


@pytest.mark.parametrize("name", [*DECODERS, "wan-2.2-vae-encode"])
def test_a_hook_on_any_module_fires_and_the_caches_still_fit(name):
    def spoil(module, args, output):
        return (output[0] + 0.5, output[1]) if isinstance(output, tuple) else output + 0.5

    twins, half = Twins(name, strict=False), name.rpartition("-")[2] + "r"
    # One of each kind in each place, since the levels repeat.
    paths = {
        (type(module), *(word for word in path.split(".") if not word.isdigit())): path
        for path, module in twins.fast.named_modules()
        if path.startswith(half) and "mid_block.resnets" not in path
    }
    before, moved = twins.agree(SMALL), 0
    for path in paths.values():
        first, second = (model.get_submodule(path) for model in (twins.plain, twins.fast))
        with first.register_forward_hook(spoil), second.register_forward_hook(spoil):
            moved += distance(twins.agree(SMALL), before) > 10 * twins.tolerance
    assert moved > 20 and twins.report.plain_calls == 0


@pytest.mark.parametrize("name", DECODERS)
def test_weights_are_followed(name, device):
    twins = Twins(name, device)
    before = twins.agree(SMALL)
    for model in (twins.plain, twins.fast):
        for weight in model.parameters():
            weight.data *= 1.1
    assert distance(twins.agree(SMALL), before) > 1e-2
    assert_all_fast(twins)


@pytest.mark.parametrize("name", DECODERS)
def test_an_overflow_is_redone_from_the_first_chunk(name, device):
    twins = Twins(name, device, torch.float16, strict=False)
    for model in (twins.plain, twins.fast):
        for key, weight in model.decoder.conv_in.named_parameters():
            weight *= 1e4 if key.endswith("weight") else 1
    latents = twins.case.inputs(*SMALL)["z"].half().float() / 10
    latents[:, :, -1] *= 1000  # Only the last chunk overflows.
    assert not twins.case.run(twins.plain, z=latents).isfinite().all()
    expected = twins.case.run(twins.plain.float(), z=latents)
    with pytest.warns(UserWarning, match="fp32"):
        result = twins.case.run(twins.fast, z=latents)
    assert result.dtype == torch.float16 and distance(result, expected) < 3e-3


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, RuntimeError])
@pytest.mark.parametrize("name", DECODERS)
def test_a_failure_in_a_later_chunk_leaves_no_trace(name, error, device, monkeypatch):
    twins, calls, own = Twins(name, device, strict=False), [], ops.conv_over_clip
    twins.agree(SMALL)

    def fail_once(*args, **kwargs):
        calls.append(None)
        if len(calls) == 30:
            raise error("no room")
        return own(*args, **kwargs)

    monkeypatch.setattr(ops, "conv_over_clip", fail_once)
    with pytest.warns(UserWarning, match="rerun"):
        twins.agree(SMALL)
    twins.agree(SMALL)


def test_threads_share_wans_vae_although_it_keeps_its_cache_in_itself(device):
    twins = Twins("wan-vae-decode", device)
    inputs = [noise(1, 4, 3, 2, 2, seed=seed) for seed in range(8)]
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(torch.no_grad()(lambda z: twins.case.run(twins.fast, z=z)), inputs))
    assert all(
        distance(out, twins.case.run(twins.plain, z=z)) < 1e-5 for out, z in zip(results, inputs, strict=True)
    )
    assert_all_fast(twins)


@pytest.mark.parametrize("name", DECODERS)
def test_the_vae_stays_itself(name, tmp_path):
    twins = Twins(name)
    expected = twins.agree(SMALL)
    twins.fast.save_pretrained(tmp_path)
    copies = copy.deepcopy(twins.fast), pickle.loads(pickle.dumps(twins.fast))
    for model in (twins.case.cls.from_pretrained(tmp_path), *copies):
        assert distance(twins.case.run(model, SMALL), expected) < 1e-5
    assert [surestep.report(model).fast_calls for model in copies] == [1, 1]
    assert torch.equal(twins.case.run(surestep.restore(twins.fast), SMALL), expected)
    assert not {"_decode", "_surestep"} & vars(twins.fast).keys()


@pytest.mark.parametrize("name", DECODERS)
def test_gradients_and_an_ignored_half_take_diffusers_code(name):
    twins = Twins(name)
    with torch.enable_grad():
        for model in (twins.plain, twins.fast):
            twins.case.run(model, SMALL).sum().backward()
    assert all(
        ours.grad is theirs.grad is None or torch.equal(ours.grad, theirs.grad)
        for ours, theirs in zip(twins.fast.parameters(), twins.plain.parameters(), strict=True)
    )
    surestep.accelerate(twins.fast, ignore="decoder", strict=True)
    twins.agree(SMALL)
    assert twins.report.fast_calls == 0


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("name", DECODERS)
def test_low_memory_wins_in_either_order(name, order):
    twins = Twins(name)
    surestep.restore(twins.fast)
    for change in (surestep.accelerate, surestep.low_memory)[::order]:
        change(twins.fast)
    twins.agree(SMALL)
    holder = twins.fast.decoder if "cog" in name else twins.fast
    assert "SlicedMethod" in str(vars(holder)) and "is not accelerated" in str(twins.report)


def test_a_bare_half_is_left_alone_since_its_caller_holds_the_cache():
    decoder = surestep.accelerate(Twins("wan-vae-decode").plain.decoder, strict=True)
    assert "forward" not in vars(decoder) and "left as it was" in str(surestep.report(decoder))


@pytest.mark.parametrize("goes_back", [False, True])
def test_cogvideox_reuses_its_caches_unless_other_code_may_read_them_again(goes_back, device, monkeypatch):
    twins, addresses, continued = Twins("cogvideox-vae-decode", device), [], cogvideox_vae._continued

    def branch(vae, z, return_dict=True):
        cache = vae.decoder(z[:, :, :1])[1]
        return DecoderOutput(
            torch.cat([vae.decoder(sign * z[:, :, 1:3], conv_cache=cache)[0] for sign in (1, -1)])
        )

    def record(call, prologue, earlier):
        out, kept = continued(call, prologue, earlier)
        addresses.extend([] if earlier is None else [kept.data_ptr() == earlier.data_ptr()])
        return out, kept

    if goes_back:
        monkeypatch.setattr(twins.case.cls, "_decode", branch)
    latents = noise(1, 4, 7, 2, 3)
    twins.case.run(twins.fast, z=latents)  # The probes are done.
    monkeypatch.setattr(cogvideox_vae, "_continued", record)
    assert distance(*(twins.case.run(model, z=latents) for model in (twins.fast, twins.plain))) < 1e-5
    assert set(addresses) == {not goes_back}


@pytest.mark.parametrize("name", ["wan-vae-decode", "cogvideox-vae-encode"])
def test_onediffs_handle_passes_the_first_probe_of_a_process(name, monkeypatch):
    monkeypatch.setattr(probe, "_verdicts", {})
    case = CASES[name]
    vae = case.build("cpu", torch.float32)
    expected, handle = case.run(vae), oneflow_compile(vae)
    assert distance(case.run(handle), expected) < 1e-5
    report = surestep.report(handle)
    assert report.fast_calls and report.blocks_fast == report.blocks_total and not report.fallbacks
