import pytest
import torch

from surestep import SurestepError
from surestep.utils.distributed import take_gpu


@pytest.fixture
def made_current(monkeypatch):
    """As the second process on a machine with four GPUs."""
    devices = []
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "set_device", devices.append)
    return devices


@pytest.mark.parametrize(("listed", "GPU"), [((), 1), ((2, 3), 3), ((3, 7), 1)])
def test_a_process_takes_the_gpu_of_its_number_or_of_its_place_in_the_list(listed, gpu, made_current):
    assert [take_gpu(2, listed)] == made_current == [torch.device("cuda", gpu)]


def test_more_processes_than_gpus_are_refused(made_current):
    with pytest.raises(SurestepError, match="use --nproc_per_node=4"):
        take_gpu(5)
