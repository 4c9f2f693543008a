import pytest
import torch

from surestep import SurestepError
from surestep.utils.distributed import explain_failed_collectives, select_device


@pytest.fixture
def made_current(monkeypatch):
    """As the second process on a machine with four GPUs."""
    devices = []
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "set_device", devices.append)
    return devices


@pytest.mark.parametrize(("preferred", "gpu"), [((), 1), ((2, 3), 3), ((3, 7), 1)])
def test_the_local_rank_selects_the_gpu(preferred, gpu, made_current):
    assert [select_device(2, preferred)] == made_current == [torch.device("cuda", gpu)]


def test_more_processes_than_gpus_are_refused(made_current, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "5")
    with pytest.raises(SurestepError, match="5 processes, but 4 visible GPUs; use --nproc_per_node=4"):
        select_device()


@pytest.mark.parametrize(
    ("error", "raised"),
    [(torch.distributed.DistNetworkError("closed"), SurestepError), (RuntimeError("gloo"), RuntimeError)],
)
def test_only_a_distributed_error_is_blamed_on_another_process(error, raised):
    with pytest.raises(raised), explain_failed_collectives():
        raise error
