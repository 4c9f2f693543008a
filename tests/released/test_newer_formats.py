"""A file of a format that we do not know yet is refused by name."""

import json
import pickle

import pytest
from released import release_files

import surestep
from surestep.runtime import patching, postprocess
from surestep.train.runs import Experiment, choose_run


@pytest.mark.parametrize(
    "build",
    [
        lambda: surestep.accelerate(release_files.unet()),
        lambda: surestep.accelerate(release_files.pipeline()).image_processor,
        lambda: surestep.accelerate(release_files.video_vae()),
        lambda: surestep.low_memory(release_files.video_vae()),
    ],
)
def test_a_newer_pickle_is_refused(build, monkeypatch):
    target = build()
    with monkeypatch.context() as newer:
        for module in (patching, postprocess):
            newer.setattr(module, "PICKLE_FORMAT", 99)
        stored = pickle.dumps(target)
    with pytest.raises(surestep.SurestepError, match=r"format 99.* install a newer surestep"):
        pickle.loads(stored)


@pytest.mark.parametrize("is_named", [False, True])
def test_a_newer_run_is_refused(is_named, tmp_path):
    experiment = Experiment(tmp_path, [tmp_path / "config.yaml"], "", "")
    mark = choose_run(experiment, False, print) / "run.json"
    mark.write_text(json.dumps(json.loads(mark.read_bytes()) | {"format": 99}))
    with pytest.raises(surestep.SurestepError, match=r"run\.json has format 99"):
        choose_run(experiment, str(mark.parent) if is_named else True, print)
