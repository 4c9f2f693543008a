import pytest
import torch

from surestep.utils.threads import one_cpu_thread


@pytest.mark.parametrize(("device", "inside"), [("cuda", 1), ("cpu", 2)])
def test_only_a_gpus_checks_take_one_thread_and_the_count_comes_back(device, inside):
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        with pytest.raises(KeyError), one_cpu_thread(torch.device(device)):
            assert torch.get_num_threads() == inside
            raise KeyError
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(before)
