"""Real OneDiff has the same package names, and pip lets either overwrite the other's files."""

import json
import shlex
import sys
from importlib import metadata

_OURS = "surestep-onediff"
_THEIRS = ("onediff", "onediffx", "oneflow", "nexfort")


def refuse_mixed_install() -> None:
    if found := [name for name in _THEIRS if any(metadata.distributions(name=name))]:
        pip = f"{shlex.quote(sys.executable)} -m pip"
        raise ImportError(
            f"{_OURS} cannot share an environment with the real {', '.join(found)}. To repair it, run:\n"
            f"{pip} uninstall -y {' '.join(found)} {_OURS} && {pip} install {shlex.quote(_source())}"
        )


def _source() -> str:
    """Where this package was installed from."""
    record = next((own.read_text("direct_url.json") for own in metadata.distributions(name=_OURS)), None)
    if record is None:
        return _OURS
    origin = json.loads(record)
    url = origin["url"]
    if vcs := origin.get("vcs_info"):
        url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
    return f"{url}#subdirectory={origin['subdirectory']}" if "subdirectory" in origin else url
