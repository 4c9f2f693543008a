"""The names of the workloads and methods. Imports nothing heavy, so that a typo is caught at once."""

from surestep.errors import SurestepError

MAIN = ("sd15-unet", "sdxl-unet", "svd-unet", "sdxl-vae", "svd-vae")
SMALL = ("small-sd-unet", "small-sd-vae", "small-svd-unet", "small-svd-vae")
PIPELINES = ("sdxl-pipeline", "svd-pipeline", "cifar-pipeline")
WORKLOADS = (*MAIN, "sdxl-vae-fp32", *PIPELINES, *SMALL)
PRESETS = {"main": MAIN, "small": SMALL}
PEERS = ("eager", "compile", "no-graphs")


def expand_workloads(names: list[str]) -> list[str]:
    for name in names:
        if name not in WORKLOADS and name not in PRESETS:
            raise SurestepError(f"no workload {name}; choose from {', '.join((*PRESETS, *WORKLOADS))}")
    return list(dict.fromkeys(workload for name in names for workload in PRESETS.get(name, (name,))))


def parse_peers(text: str) -> list[str]:
    peers = list(dict.fromkeys(name.strip() for name in text.split(",") if name.strip()))
    for name in peers:
        if name not in PEERS:
            raise SurestepError(f"cannot compare against {name}; choose from {', '.join(PEERS)}")
    return peers
