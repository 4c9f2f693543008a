"""FlashAttention 3 runs where it is installed, sound and faster than cuDNN. Otherwise nothing changes."""

import os
import sys
from importlib import import_module, invalidate_caches

import pytest
import torch
from tiny_models import Twins

from surestep import ops
from surestep.cli.doctor import _print_races
from surestep.ops import backend, flash_attention, op, races
from surestep.utils import torch_private
from surestep.utils.metrics import distance

MODULE = "flash_attn_interface"
STAND_IN = """
import torch
calls = []
def flash_attn_func(q, k, v, softmax_scale=None, causal=False):
    calls.append(q.shape)
    out = torch.nn.functional.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)))
    out = out.transpose(1, 2).contiguous()
"""
SOUND = STAND_IN + "    return out"
BROKEN = {
    "undefined symbol": "raise ImportError('undefined symbol')",
    "has no attribute": "",
    "does not support": STAND_IN + "    raise RuntimeError('This build does not support FP16.')",
    "is off by": STAND_IN + "    return -out",
}
attention = import_module("surestep.ops.attention")


def forget():
    for cached in (flash_attention.is_installed, flash_attention.race_against, flash_attention._function):
        cached.cache_clear()


@pytest.fixture
def install(unchecked, tmp_path, monkeypatch):
    """The CPU passes for Hopper. Each call is a new process, with this source or else the last one."""
    pytest.importorskip("triton")

    def cudnn(q, k, v, *_):
        return (torch.nn.functional.scaled_dot_product_attention(q, k, v),)

    def install(source=None, seconds=0.9):
        if source is not None:
            (tmp_path / f"{MODULE}.py").write_text(source)
        sys.modules.pop(MODULE, None)
        invalidate_caches()
        forget()
        if seconds:
            monkeypatch.setattr(races.Race, "_run", lambda *_: races.Times(seconds, 1))

    for module in (attention, backend):
        monkeypatch.setattr(module, "is_hopper", lambda device: True)
    monkeypatch.setattr(torch_private, "cudnn_attention", cudnn)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("SURESTEP_KERNELS", raising=False)
    monkeypatch.syspath_prepend(tmp_path)
    real = sys.modules.pop(MODULE, None)
    yield install
    sys.modules.pop(MODULE, None)
    sys.modules.update({MODULE: real} if real else {})
    forget()


def chosen(dtype=torch.bfloat16, head_dim=16, view=lambda x: x, device="cpu"):
    """For slices of one projection, as a block makes them."""
    q, k, v = map(view, torch.randn(2, 70, 9 * head_dim).to(device, dtype).chunk(3, 2))
    with op.recording_use() as used:
        result = ops.attention(q[:, :50], k, v, 3)
    expected = attention._attention.reference(q[:, :50].double(), k.double(), v.double(), 3, False, None)
    assert distance(result, expected) < 1e-2 and not op.failures
    [name] = used
    return name.split()[0]


@pytest.mark.parametrize("source", [SOUND, SOUND + ", None"], ids=["tensor", "tuple"])
def test_it_runs_where_it_wins(source, install):
    install(source)
    assert chosen() == "FlashAttention" and sys.modules[MODULE].calls[-1] == (2, 50, 3, 16)


def test_the_race_is_against_cudnn_and_is_shown(install, monkeypatch, capsys):
    def seconds(function, args, device):
        function(*args)
        return {flash_attention.attend: 0.001, attention._cudnn_attention: 0.002}[function]

    install(SOUND, seconds=None)
    monkeypatch.setattr(flash_attention, "_RACE_TOKENS", 4)
    monkeypatch.setattr(races, "_seconds", seconds)
    _print_races(torch.device("cpu"))
    lines = capsys.readouterr().out.splitlines()[2:]
    assert len(lines) == 4 and all(" used " in line and "1.00 ms against 2.00" in line for line in lines)


def test_a_race_holds_for_one_head_size_until_it_is_installed_again(install, tmp_path):
    install(SOUND, seconds=0.99)
    assert chosen() == "cuDNN's"
    install(seconds=0.9)
    assert (chosen(), chosen(head_dim=8)) == ("cuDNN's", "FlashAttention")
    os.utime(tmp_path / f"{MODULE}.py", (0, 0))
    install(seconds=0.9)
    assert chosen() == "FlashAttention"


def test_without_it_nothing_is_imported_raced_or_shown(install, monkeypatch, capsys):
    monkeypatch.setattr(flash_attention, "_MODULE", "not_installed")
    install()
    _print_races(torch.device("cpu"))
    assert chosen() == "cuDNN's" and not capsys.readouterr().out
    assert flash_attention.race_against.cache_info().currsize == 0


@pytest.mark.parametrize("fault", BROKEN)
def test_a_broken_build_leaves_the_call_to_cudnn_and_the_doctor_says_why(fault, install, capsys):
    install(BROKEN[fault])
    assert chosen() == "cuDNN's"
    _print_races(torch.device("cpu"))
    assert capsys.readouterr().out.count(fault) == 4


def test_a_build_that_breaks_after_it_has_won_is_not_used(install):
    install(STAND_IN + "    return out * sign\nsign = 1")
    assert chosen() == "FlashAttention"
    install()
    import_module(MODULE).sign = -1
    assert chosen() == "cuDNN's"


def test_a_missing_dtype_or_head_size_leaves_the_others_on(install):
    install(STAND_IN + "    assert q.dtype == torch.bfloat16 and q.shape[3] <= 16\n    return out")
    assert (chosen(torch.float16), chosen(head_dim=24), chosen()) == ("cuDNN's", "cuDNN's", "FlashAttention")


@pytest.mark.parametrize("source", [SOUND, BROKEN["is off by"]], ids=["sound", "wrong"])
def test_a_strict_model_runs_with_either_build(source, install):
    install(source)
    twins = Twins("flux", torch.device("cpu"), torch.bfloat16, strict=True)
    twins.agree((1, 4, 6))
    assert twins.report.blocks_fast == twins.report.blocks_total
    assert (len(sys.modules[MODULE].calls) > 1) == (source == SOUND)


def test_each_form_is_checked_on_first_use(install):
    install(STAND_IN + "    return out if q.is_contiguous() else -out")
    q, k, v = torch.randn(2, 70, 48).bfloat16().chunk(3, 2)
    with pytest.warns(UserWarning, match="FlashAttention 3, which is off by"):
        result = ops.attention(q, k, v, 2)
    assert torch.equal(result, attention._cudnn_attention(q, k, v, 2))


VIEWS = {
    "offset": lambda x: torch.cat([x, x], 2)[..., 1:49],
    "odd rows": lambda x: torch.cat([x, x[..., :1]], 2)[..., :48],
    "channels first": lambda x: x.mT.contiguous().mT,
    "broadcast": lambda x: x[:1].expand_as(x),
    "gradients": lambda x: x.clone().requires_grad_(),
}


@pytest.mark.parametrize("view", VIEWS)
def test_it_gets_no_tensor_that_it_may_fail_on(view, install):
    install(SOUND)
    with torch.enable_grad():
        assert chosen(view=VIEWS[view]) == "cuDNN's"


def test_a_forced_back_end_goes_without_it(install, monkeypatch):
    install(SOUND)
    monkeypatch.setenv("SURESTEP_KERNELS", "torch")
    assert chosen() == "cuDNN's" and MODULE not in sys.modules


def test_a_race_waits_until_a_capture_is_over(install, monkeypatch):
    race, gpu = attention.flash_race(16), torch.device("cuda", 0)
    monkeypatch.setattr(race, "_recall_or_run", lambda *_: races.Times(1, 2))
    for is_capturing, is_used in ((True, False), (False, True), (True, True)):
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda answer=is_capturing: answer)
        assert race.is_faster(gpu, torch.bfloat16) == is_used


@pytest.mark.gpu
@pytest.mark.parametrize("head_dim", [40, 64, 128])
def test_the_real_package_agrees_and_replays(head_dim, unchecked, monkeypatch):
    pytest.importorskip(MODULE)
    gpu = torch.device("cuda", 0)
    if not backend.is_hopper(gpu):
        pytest.skip("FlashAttention 3 is used only on Hopper")
    monkeypatch.delenv("SURESTEP_KERNELS", raising=False)
    monkeypatch.setattr(races, "_LEAST_LEAD", 0)
    race = attention.flash_race(head_dim)
    assert race.times(gpu, torch.bfloat16), race.errors
    assert chosen(head_dim=head_dim, device=gpu) == "FlashAttention"
    q, k, v = torch.randn(3, 2, 1000, 3 * head_dim, device=gpu, dtype=torch.bfloat16)
    ops.attention(q, k, v, 3)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = ops.attention(q, k, v, 3)
    for _ in range(2):
        q.normal_()
        graph.replay()
        assert torch.equal(replayed, flash_attention.attend(q, k, v, 3))
