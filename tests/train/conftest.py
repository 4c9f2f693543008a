import shutil

import pytest
import tiny_runs

from surestep.train import memory


@pytest.fixture(scope="session")
def template(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    tiny_runs.lay_out(folder)
    return folder


@pytest.fixture(scope="session")
def traces():
    return {}


@pytest.fixture(autouse=True)
def trace_each_architecture_once(traces, monkeypatch):
    """The memory estimate's pass over the meta device takes longer than a short run."""
    trace = memory._trace_activations

    def cached(vae):
        if (config := vae.to_json_string()) not in traces:
            traces[config] = trace(vae)
        return traces[config]

    monkeypatch.setattr(memory, "_trace_activations", cached)


@pytest.fixture
def project(template, tmp_path, monkeypatch):
    """The current folder, with a config, starting weights, clips and their lists."""
    shutil.copytree(template, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("surestep.train.losses.discriminators.CLIP_BLOCKS", tiny_runs.CLIP_BLOCKS)
    return tmp_path


@pytest.fixture
def train(project, command, monkeypatch):
    """Run the config with more words, on the CPU, where a run repeats exactly. Returns what it printed."""
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)

    def train(*words):
        status, output, errors = command(*tiny_runs.WORDS, *words)
        assert status == 0, errors
        return output

    return train


@pytest.fixture
def quick(train):
    return lambda *words: train(*tiny_runs.QUICK, *words)
