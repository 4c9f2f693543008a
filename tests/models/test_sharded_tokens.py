"""Every transformer whose tokens `--parallel` shards, in three gloo processes on a CPU."""

import json
import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from child_processes import run_as_ranks
from tiny_models import CASES, Twins, noise

from surestep import SurestepError
from surestep.models.registry import spec_of_class
from surestep.parallel import tokens
from surestep.utils.metrics import distance

# No number of tokens divides by three, and some leave two processes short.
SIZE = (2, 4, 10)
NAMES = [
    name for name, case in CASES.items() if getattr(spec_of_class(case.cls), "parallel", None) == "sequence"
]
RESIDUALS = {
    "flux": {f"controlnet_{stack}_samples": [noise(2, 40, 48)] for stack in ("block", "single_block")},
    "qwen-image": {"controlnet_block_samples": [noise(2, 40, 48)]},
    "z-image": {"controlnet_block_samples": {index: noise(2, 96, 48) for index in range(2)}},
}


def compare(name):
    """Distances from one process's results, and the share of the tokens that the last block is given."""
    twins, counts = Twins(name, strict=False), []
    assert tokens.can_shard(twins.fast)
    tokens.shard(twins.fast)
    for model in (twins.plain, twins.fast):
        stack = next(filter(None, map(model._modules.get, ("transformer_blocks", "blocks", "layers"))))
        stack[-1].register_forward_hook(lambda *given: counts.append(given[2][-1].numel()))
    calls = [{}, RESIDUALS[name]] if name in RESIDUALS else [{}]
    expected = [twins.case.run(twins.plain, SIZE, **changes) for changes in calls]
    results = [twins.case.run(twins.fast, SIZE, **changes, return_dict=False) for changes in calls]
    assert len(calls) == 1 or distance(*expected) > 0.01
    assert twins.report.fast_calls == len(calls)
    return max(map(distance, results, expected)), counts[-1] / counts[0]


def refusal_of_a_kv_cache():
    twins = Twins("flux2-klein", strict=False)
    tokens.shard(twins.fast)
    try:
        twins.case.run(twins.fast, SIZE, kv_cache_mode="extract", num_ref_tokens=4)
    except SurestepError as error:
        return str(error)


@pytest.mark.diffusers("0.41")
def test_the_shards_of_tokens_make_up_the_whole(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    statuses, errors = run_as_ranks([__file__], {}, {}, {})
    assert statuses == [0, 0, 0], errors
    for rank in range(3):
        results, refusal = json.loads(Path(f"{rank}.json").read_text())
        assert list(results) == NAMES
        for name, (apart, share) in results.items():
            assert apart < 1e-5 and share < 0.4, name
        assert "cannot shard a call of Flux2Transformer2DModel with kv_cache_mode='extract'" in refusal


def test_hunyuan_video_is_sharded_only_with_its_rewrites():
    twins = Twins("hunyuan-video-1.5")
    assert tokens.can_shard(twins.fast) and not tokens.can_shard(twins.plain)


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    dist.init_process_group("gloo")
    found = {name: compare(name) for name in NAMES}, refusal_of_a_kv_cache()
    Path(f"{os.environ['RANK']}.json").write_text(json.dumps(found))
    dist.destroy_process_group()
