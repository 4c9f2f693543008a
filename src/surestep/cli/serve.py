"""`surestep serve`: its options."""

import importlib.util
import logging
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from surestep.cli import options
from surestep.cli.messages import print_notice, say, warn
from surestep.errors import SurestepError
from surestep.generation.messages import shorten
from surestep.generation.request import Request, parse_size
from surestep.generation.result import public_name
from surestep.generation.setup import Setup
from surestep.utils import sizes

_SERVE_MODULES = ("fastapi", "uvicorn", "python_multipart", "prometheus_client")
_MAX_KEEP_HOURS = 87_600


def _default(help: str, metavar: str | None = None) -> Any:
    return typer.Option(help=help, metavar=metavar, rich_help_panel="For requests that do not say")


def _defaults(
    steps: Annotated[int | None, _default("Denoising steps.")] = None,
    size: Annotated[str | None, _default("Such as 1024x576. The warm-up runs at this size.", "WxH")] = None,
    guidance: Annotated[float | None, _default("How closely to follow the prompt.")] = None,
    negative_prompt: Annotated[str | None, _default("What to avoid.")] = None,
    scheduler: Annotated[str | None, _default("Such as euler, dpmpp-2m-karras or unipc.")] = None,
    frames: Annotated[int | None, _default("Frames of a video.")] = None,
    fps: Annotated[float | None, _default("Frames per second.")] = None,
) -> dict[str, Any]:
    return {
        "steps": steps,
        "size": parse_size(size),
        "guidance": guidance,
        "negative_prompt": negative_prompt,
        "scheduler": scheduler,
        "frames": frames,
        "fps": fps,
    }


@options.expand(setup=options.exact_setup, lossy=options.lossy_settings, defaults=_defaults)
def serve(
    *,
    setup: Setup,
    lossy: dict[str, Any],
    lora: options.NamedLoras = None,
    defaults: dict[str, Any],
    host: Annotated[
        str, typer.Option(help="Any other address needs --api-key or --no-api-key.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    api_key: Annotated[
        str | None, typer.Option(envvar="SURESTEP_API_KEY", help="What clients must send as their key.")
    ] = None,
    no_api_key: Annotated[
        bool, typer.Option("--no-api-key", help="Serve anyone who can reach the address.")
    ] = False,
    name: Annotated[str | None, typer.Option(help="What clients call the model.")] = None,
    queue: Annotated[int, typer.Option(min=1, help="Requests that may wait or run at once.")] = 32,
    max_body: Annotated[str, typer.Option(metavar="SIZE", help="The limit on a request's body.")] = "32MiB",
    data: Annotated[Path, typer.Option(help="The folder for video jobs and files.")] = Path("surestep-data"),
    keep_hours: Annotated[float, typer.Option(help="Finished jobs and files expire after this.")] = 24,
    replicas: Annotated[
        int | None, typer.Option(min=1, help="Run this many copies of the model on Ray Serve, each on a GPU.")
    ] = None,
    ray_address: Annotated[
        str | None, typer.Option(help="A running Ray cluster. Default: start Ray on this machine.")
    ] = None,
) -> None:
    """Serve a model behind OpenAI's images and videos APIs."""
    setup = replace(setup, **lossy, loras=options.parse_named_loras(lora))
    if not (max_body_bytes := sizes.parse_size(max_body)):
        raise SurestepError(f"--max-body must be a size such as 32MiB, not {shorten(max_body)}")
    if not 0 < keep_hours <= _MAX_KEEP_HOURS:
        raise SurestepError(f"--keep-hours must be above 0 and at most {_MAX_KEEP_HOURS}, not {keep_hours:g}")
    if ray_address and not replicas:
        raise SurestepError("--ray-address needs --replicas")
    _require_extra("serve", *_SERVE_MODULES)
    if replicas:
        _require_extra("ray", "ray")

    from surestep.server.access import Access
    from surestep.server.listening import listen, url_of
    from surestep.server.settings import Settings

    access = Access(api_key, is_open=no_api_key)
    if not access.allows_listening_on(host):
        raise SurestepError(f"other machines could reach --host {host}; give --api-key, or else --no-api-key")
    settings = Settings(
        name=name or public_name(setup.model),
        defaults=Request(setup.model, **defaults),
        access=access,
        queue_capacity=queue,
        max_body_bytes=max_body_bytes,
        folder=data,
        keep_seconds=3600 * keep_hours,
    )
    with listen(host, port) as listener:
        from surestep.server.running import Server

        server = Server(_backend(setup, settings.name, replicas, ray_address), settings, listener)
        logging.basicConfig(format="%(asctime)s %(message)s")
        logging.getLogger("uvicorn.access").setLevel(logging.INFO)
        with server.stopped_by_signals():
            say(f"Loading {settings.name}, to serve it at {url_of(listener)}")
            server.run(on_ready=lambda: say(f"Ready at {url_of(listener)}"))


def _backend(setup: Setup, name: str, replicas: int | None, ray_address: str | None) -> Any:
    if replicas is None:
        from surestep.server.model import LocalModel

        return LocalModel(setup, print_notice)

    from surestep.server.replicas import Replicas

    warn("Ray opens ports of its own, which need no key; run it only on a network that you trust")
    return Replicas(setup, name, replicas, ray_address)


def _require_extra(extra: str, *modules: str) -> None:
    if missing := [module for module in modules if importlib.util.find_spec(module) is None]:
        raise SurestepError(f"this needs {missing[0]}; in surestep's checkout, run: pip install '.[{extra}]'")
