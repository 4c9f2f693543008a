"""`attention="8bit"` on whole models."""

import copy
import pickle

import pytest
import torch
from quantized_models import without_rewrites
from tiny_models import CASES, Twins

import surestep
from surestep import ops
from surestep.ops import op, quantized_attention
from surestep.runtime import attention
from surestep.utils.metrics import distance

SMALL = (2, 4, 4)


def dtype_for(device):
    return torch.float32 if device.type == "cpu" else torch.float16


@pytest.fixture
def calls(monkeypatch):
    """The numbers of queries and keys of each attention in 8 bits, which a GPU takes here at any size."""
    monkeypatch.setattr(quantized_attention, "fewest_keys", lambda device: 0)
    found, attend, fused = [], quantized_attention._attention, quantized_attention._normed_attention

    def record(q, k, *rest):
        found.append((q.shape[1], k.shape[1]))
        return attend(q, k, *rest)

    def record_fused(joint, *rest):
        if joint.is_cuda:  # A CPU's reference goes on to `_attention`.
            found.append((joint.shape[1],) * 2)
        return fused(joint, *rest)

    monkeypatch.setattr(quantized_attention, "_attention", record)
    monkeypatch.setattr(quantized_attention, "_normed_attention", record_fused)
    return found


@pytest.mark.parametrize("name", ["flux", "svd"])
def test_a_graph_replays_it_and_a_new_call_of_accelerate_ends_it(name, device, cpu_graphs, calls):
    twins = Twins(name, device, dtype_for(device), attention="8bit", graphs=True)
    first, *later = (twins.case.run(twins.fast) for _ in range(3))
    assert calls and twins.report.graphs_captured == 1 and twins.report.fallbacks == []
    assert all(torch.equal(first, each) for each in later)
    calls.clear()
    exact = twins.case.run(surestep.accelerate(twins.fast))
    assert not calls and "attention runs" not in str(twins.report)
    assert 1e-5 < distance(first, exact) < 0.03


def test_attention_to_a_prompt_stays_exact(calls):
    twins = Twins("wan", attention="8bit")
    twins.case.run(twins.fast, (1, 8, 12))
    assert len(calls) == len(twins.fast.blocks) and all(queries == keys for queries, keys in calls)


@pytest.mark.parametrize("name", ["wan", "flux", "cogvideox-5b", "sd3.5"])
def test_the_norm_and_rope_are_fused_into_it(name, device, calls, monkeypatch):
    fused, attend = [], quantized_attention.normed_attention
    monkeypatch.setattr(
        quantized_attention, "normed_attention", lambda *args: fused.append(1) or attend(*args)
    )
    case = CASES[name]
    model = surestep.accelerate(case.build(device, dtype_for(device)), attention="8bit", graphs=False)
    result = case.run(model, (1, 4, 4))
    assert fused and surestep.report(model).fallbacks == []
    monkeypatch.setattr(quantized_attention, "_can_fuse", lambda *_: False)
    assert distance(result, case.run(model, (1, 4, 4))) < (1e-6 if device.type == "cpu" else 0.03)


@pytest.mark.diffusers("0.39")
def test_a_mask_is_not_lost_to_the_fused_norm(calls):
    with pytest.warns(UserWarning, match="has no effect"):
        Twins("qwen-image", attention="8bit").agree(SMALL)
    assert not calls


def test_attention_too_short_to_gain_stays_exact_and_the_user_is_told(monkeypatch):
    for module in (quantized_attention, attention):
        monkeypatch.setattr(module, "fewest_keys", lambda device: 100)
    twins = Twins("flux", attention="8bit")
    with pytest.warns(
        UserWarning, match="no effect, since its attention has fewer than 100 tokens"
    ) as caught:
        twins.agree(SMALL, calls=2)
    assert len(caught) == 1 and "has no effect" in str(twins.report)
    assert distance(*(twins.case.run(model, (1, 12, 12)) for model in (twins.fast, twins.plain))) > 1e-5
    assert "attention runs in FP8" in str(twins.report)


def test_a_vae_stays_exact_and_the_user_is_told(calls):
    with pytest.warns(UserWarning, match='attention="8bit" has no effect: no denoiser'):
        twins = Twins("vae-decode", attention="8bit", strict=False)
    twins.agree()
    assert not calls


def test_a_compiled_transformer_takes_it(device, traced_graphs, calls):
    case = without_rewrites()
    plain = case.build(device, dtype_for(device))
    fast = surestep.accelerate(copy.deepcopy(plain), attention="8bit", strict=True)
    first = case.run(fast, SMALL)
    assert calls and torch.equal(case.run(fast, SMALL), first)
    assert any("surestep.attention" in graph.code for graph in traced_graphs)
    assert 1e-5 < distance(first, case.run(plain, SMALL)) < 0.03
    assert "attention runs in" in str(surestep.report(fast)) and surestep.report(fast).fallbacks == []


def test_a_pickle_keeps_it():
    case = CASES["flux"]
    model = surestep.accelerate(case.build(), attention="8bit")
    assert torch.equal(case.run(pickle.loads(pickle.dumps(model))), case.run(model))


def test_a_faulty_kernel_is_caught(new_machine, monkeypatch):
    from surestep.kernels import quantized_attention as kernel

    attend = kernel.attention
    monkeypatch.setattr(kernel, "attention", lambda *args: attend(*args) or args[2].mul_(1.2))
    q = torch.randn(1, 9, 64, generator=torch.Generator().manual_seed(0)).to(new_machine, torch.float16)
    with pytest.warns(UserWarning, match="attention in 8 bits, which is off by"):
        result = quantized_attention.quantized_attention(q, q, q, 1)
    assert distance(result, ops.attention(q, q, q, 1)) < 0.07 and len(op.failures) == 1


def test_an_unknown_value_is_refused():
    with pytest.raises(surestep.SurestepError, match='must be "exact" or "8bit", not \'fp8\''):
        surestep.accelerate(CASES["flux"].build(), attention="fp8")
