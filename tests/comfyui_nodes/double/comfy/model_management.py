"""A stand-in for the little of ComfyUI's memory manager that the nodes rely on."""

from types import SimpleNamespace

current_loaded_models = []
_interrupts = []


class InterruptProcessingException(Exception):  # noqa: N818
    pass


def interrupt_current_processing(value=True):
    _interrupts[:] = [InterruptProcessingException] * value


def throw_exception_if_processing_interrupted():
    if _interrupts:
        raise _interrupts.pop()


def get_free_memory(device):
    return 2**34


def loaded_models():
    return [entry.model for entry in current_loaded_models]


def load_models_gpu(patchers, memory_required=0):
    for patcher in patchers:
        if patcher not in loaded_models():
            _unload(lambda entry, patcher=patcher: patcher.is_clone(entry.model))
            patcher.partially_load(patcher.load_device, get_free_memory(None) - memory_required)
            current_loaded_models.append(SimpleNamespace(model=patcher))


def free_memory(memory_required, device, keep_loaded=()):
    _unload(lambda entry: entry not in keep_loaded)


def unload_all_models():
    _unload(lambda entry: True)


def _unload(is_chosen):
    for entry in list(filter(is_chosen, current_loaded_models)):
        entry.model.unpatch_model(entry.model.offload_device)
        current_loaded_models.remove(entry)
