"""OneDiff had to be taught a user's classes. surestep runs them as they are."""

from typing import Any


def register(
    *, package_names: Any = None, torch2oflow_class_map: Any = None, torch2oflow_funcs: Any = None
) -> None:
    """Has no effect."""


class _Transforms:
    def load_class_proxies_from_packages(self, package_names: Any) -> None:
        """Has no effect."""

    def update_class_proxies(self, class_proxy_dict: Any, verbose: bool = True) -> None:
        """Has no effect."""

    def transform_package(self, package_name: str) -> Any:
        return __import__(package_name, fromlist=["*"])


transform_mgr = _Transforms()
