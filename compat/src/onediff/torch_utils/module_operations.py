from typing import Any


def get_sub_module(module: Any, sub_module_name: str) -> Any:
    for name in filter(None, sub_module_name.split(".")):
        module = module[int(name)] if name.isdigit() else getattr(module, name)
    return module


def modify_sub_module(module: Any, sub_module_name: str, new_value: Any) -> None:
    path, _, name = sub_module_name.rpartition(".")
    owner = get_sub_module(module, path)
    if name.isdigit():
        owner[int(name)] = new_value
    else:
        setattr(owner, name, new_value)
