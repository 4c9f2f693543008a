from typing import Any

from surestep_onediff.deployable import compile


def transform(model: Any, **options: Any) -> Any:
    return compile(model, backend="nexfort", options=options)


nexfort_compile = transform
