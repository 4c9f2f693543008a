"""A stand-in for ComfyUI's patcher. Clones share one model, which holds the patches of the loaded one."""

import copy
from functools import partial

from comfy import model_management


class ModelPatcher:
    def __init__(self, model, load_device, offload_device):
        self.model, self.load_device, self.offload_device = model, load_device, offload_device
        self.patches, self.object_patches, self._undo = {}, {}, []
        self.model_options, self.wrappers, self._callbacks = {"transformer_options": {}}, {}, []

    def is_dynamic(self):
        return False

    def clone(self):
        other = copy.copy(self)
        other.model_options, other._callbacks = copy.deepcopy(self.model_options), list(self._callbacks)
        other.wrappers = {kind: dict(groups) for kind, groups in self.wrappers.items()}
        other.patches, other.object_patches, other._undo = dict(self.patches), dict(self.object_patches), []
        return other

    def is_clone(self, other):
        return other.model is self.model

    def add_patches(self, differences):
        self.patches |= differences

    def add_object_patch(self, path, value):
        self.object_patches[path] = value

    def add_wrapper_with_key(self, kind, key, wrapper):
        self.wrappers.setdefault(kind, {})[key] = [*self.get_wrappers(kind, key), wrapper]

    def get_wrappers(self, kind, key):
        return self.wrappers.get(kind, {}).get(key, [])

    def add_callback_with_key(self, event, key, callback):
        self._callbacks.append((event, callback))

    def cleanup(self):
        for event, callback in self._callbacks:
            if event == "cleanup":
                callback(self)

    def get_free_memory(self, device):
        return model_management.get_free_memory(device)

    def partially_load(self, device_to, extra_memory=0):
        for name, (difference,) in self.patches.items():
            weight = self.model.get_parameter(name)
            self._undo.append(partial(weight.copy_, weight.clone()))
            weight += difference
        for path, value in self.object_patches.items():
            owner, name = path.rsplit(".", 1)
            layer = self.model.get_submodule(owner)
            self._undo.append(partial(setattr, layer, name, getattr(layer, name)))
            setattr(layer, name, value)
        self.model.to(device_to)

    def unpatch_model(self, device_to=None):
        while self._undo:
            self._undo.pop()()
        self.model.to(device_to)
