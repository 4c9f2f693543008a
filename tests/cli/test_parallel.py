"""`surestep generate --parallel`, in gloo processes on a CPU."""

import json
from pathlib import Path

import numpy as np
import pytest
import tiny_pipelines
import torch
from child_processes import run_as_ranks
from PIL import Image

from surestep import SurestepError
from surestep.parallel import shard

TEXT = "--prompt cat --steps 3 --size"
# Odd numbers of samples, tokens and chunks.
JOBS = {
    "ddpm": "--steps 2 --count 3",
    "sd": f"{TEXT} 16x16 --step-cache 2",
    "sdxl": f"{TEXT} 16x16 --count 2",
    "svd": "--image start.png --steps 2 --size 16x16 --frames 17",
    "flux": f"{TEXT} 24x24 --step-cache 2",
    "sd3": f"{TEXT} 16x16",
    "wan": f"{TEXT} 48x48 --frames 9",
    "cogvideox": f"{TEXT} 32x32 --frames 5",
}
# Runs the commands in commands.json one after another, and counts the elements that each model processes.
SPY = """
import json, os, sys
import numpy as np, torch
from surestep.cli import app
from surestep.generation import writing
from surestep.generation.checkpoints import Checkpoint

def load(*args, load=Checkpoint.load):
    pipe = load(*args)
    for name, part in pipe.components.items():
        if name in ("unet", "transformer", "vae"):
            last = part.decoder if name == "vae" else part.proj_out if name == "transformer" else part
            inner = last.conv_out if name != "transformer" else last
            # Inside the hooks that shard the work.
            inner.register_forward_pre_hook(lambda _, args, name=name: note(name, args[0]))
    if os.environ.get("DIES_AT") == "attention":  # The other process then fails in diffusers' all-to-all.
        pipe.transformer.register_forward_pre_hook(lambda *_: os._exit(9))
    return pipe

def note(name, x):
    work[name] = work.get(name, 0) + x.numel()
    if os.environ.get("DIES_AT") == name:
        os._exit(9)

Checkpoint.load = load
writing.write_result = lambda result, path, _: np.save(path, np.array(result.clips)) or []
works = {}
for index, (name, argv) in enumerate(json.load(open("commands.json"))):
    os.environ["TORCHELASTIC_RESTART_COUNT"] = str(index)
    sys.argv[1:], work = argv, works.setdefault(name, {})
    try:
        app.main()
    except SystemExit as stop:
        if stop.code:
            raise
json.dump(works, open(f"work-{os.environ['WORLD_SIZE']}-{os.environ['RANK']}.json", "w"))
"""


@pytest.fixture
def run_ranks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("spy.py").write_text(SPY)
    Image.radial_gradient("L").resize((16, 16)).save("start.png")

    def run_ranks(names, *ranks):
        commands = []
        for name in names:
            if not Path(name).exists():
                getattr(tiny_pipelines, name)().save_pretrained(name)
            suffix = ".mp4" if "--frames" in JOBS[name] else ".png"
            argv = ["generate", name, *JOBS[name].split(), "--out", f"{name}-{len(ranks)}{suffix}"]
            commands.append((name, argv + ["--parallel"] * (len(ranks) > 1)))
        Path("commands.json").write_text(json.dumps(commands))
        # As under torchrun, one store outlives the commands. A port picked for each could be taken by then.
        store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        agent = {"MASTER_PORT": str(store.port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
        return run_as_ranks(["spy.py"], *(agent | rank for rank in ranks))

    return run_ranks


@pytest.mark.parametrize(("count", "names"), [(2, JOBS), (3, ["sd", "svd"])])
def test_sharding_splits_the_work_and_keeps_the_result(count, names, run_ranks):
    for ranks in ([{}], [{}] * count):
        statuses, errors = run_ranks(names, *ranks)
        assert statuses == [0] * len(ranks), errors
    alone, *shards = (
        json.loads(Path(f"work-{suffix}.json").read_text()) for suffix in ("1-0", f"{count}-0", f"{count}-1")
    )
    for name in names:
        one, several = (np.load(next(Path().glob(f"{name}-{n}.*.npy"))).astype(int) for n in (1, count))
        assert one.std() > 5 and np.abs(one - several).max() <= 1 and np.mean(one != several) < 0.01, name
        for part in alone[name].keys() - ({"vae"} if name not in ("sdxl", "svd") else set()):
            assert all(work[name][part] < 0.7 * alone[name][part] for work in shards), (name, part)


@pytest.mark.parametrize(("name", "part"), [("sd", "unet"), ("flux", "transformer"), ("flux", "attention")])
def test_the_death_of_a_process_ends_the_other_with_an_error(name, part, run_ranks):
    statuses, errors = run_ranks([name], {}, {"DIES_AT": part})
    assert statuses == [1, 9] and "surestep: another process has died" in errors
    assert not list(Path().glob("*.npy"))


def test_more_processes_than_heads_are_refused(monkeypatch):
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 3)
    with pytest.raises(SurestepError, match=r"cannot shard the 2 attention heads .* across 3 processes"):
        shard(tiny_pipelines.flux())


def test_one_process_says_that_it_is_alone(command, tmp_path):
    tiny_pipelines.ddpm().save_pretrained(tmp_path / "model")
    status, output, errors = command("generate", "model", "--steps", 1, "--count", 1, "--parallel")
    assert (status, output) == (0, "Wrote surestep.png\n") and "torchrun" in errors


def test_it_does_not_go_with_a_list_of_jobs(assert_refused):
    assert_refused("generate", "--prompts", "list.txt", "--parallel", saying="leave --parallel out")
