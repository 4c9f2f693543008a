"""The routes, and the housekeeping that runs beside them."""

import asyncio
import base64
import hashlib
import re
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib import resources
from typing import Any

from fastapi import Depends, FastAPI
from fastapi import Request as Http
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from surestep.errors import SurestepError
from surestep.generation.messages import shorten
from surestep.server import errors
from surestep.server.errors import ApiError
from surestep.server.fields import size_text
from surestep.server.images import Images
from surestep.server.service import Service, log
from surestep.server.video_jobs import VideoJobs
from surestep.server.videos import Videos

_HOUSEKEEPING_SECONDS = 60


def build_app(service: Service) -> FastAPI:
    images, jobs = Images(service), VideoJobs(service) if service.backend.makes_video else None

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        housekeeping = asyncio.create_task(_keep_house(service, images, jobs))
        yield
        housekeeping.cancel()
        if jobs:
            await jobs.close()

    # FastAPI's own documentation pages load scripts from other hosts.
    app = FastAPI(lifespan=lifespan, openapi_url=None)
    app.add_middleware(service.metrics.count_responses)
    _add_error_handlers(app, service)
    status = _Status(service)
    routes: list[tuple[str, Any]] = [
        ("GET /metrics", status.metrics),
        ("GET /v1/models", status.models),
        ("GET /v1/models/{name:path}", status.model),
        ("POST /v1/images/generations", status.refuse if jobs else images.generate),
        ("POST /v1/images/edits", status.refuse if jobs else images.edit),
    ]
    if jobs:
        videos = Videos(service, jobs)
        routes += [
            ("POST /v1/videos", videos.create),
            ("GET /v1/videos", videos.page),
            ("GET /v1/videos/{job_id}", videos.retrieve),
            ("GET /v1/videos/{job_id}/content", videos.download),
            ("DELETE /v1/videos/{job_id}", videos.delete),
        ]
    else:
        routes.append(("POST /v1/videos", status.refuse))
    for route, endpoint in routes:
        method, path = route.split()
        app.add_api_route(
            path, endpoint, methods=[method], dependencies=[Depends(service.settings.access.require)]
        )
    app.get("/")(status.page)
    app.get("/health")(status.health)
    app.get("/files/{name}")(images.download)
    return app


class _Status:
    def __init__(self, service: Service) -> None:
        self._service, self._started = service, int(time.time())
        self._page = resources.files(__package__).joinpath("page.html").read_text("utf-8")
        [script] = re.findall(r"<script[^>]*>(.*)</script>", self._page, re.DOTALL)
        digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
        self._policy = (
            f"default-src 'none'; script-src 'sha256-{digest}'; style-src 'unsafe-inline'; "
            "connect-src 'self'; img-src data:; media-src blob: data:; frame-ancestors 'none'"
        )

    async def page(self) -> Response:
        return HTMLResponse(self._page, headers={"content-security-policy": self._policy})

    async def health(self) -> Response:
        state = self._service.state
        return JSONResponse({"status": state}, 200 if state == "ready" else 503)

    async def metrics(self) -> Response:
        return Response(generate_latest(self._service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def models(self) -> dict[str, Any]:
        return {"object": "list", "data": [await self.model(self._service.settings.name)]}

    async def model(self, name: str) -> dict[str, Any]:
        service = self._service
        service.require_model(name)
        service.require_ready()
        info, makes_video = service.info, service.backend.makes_video
        return {
            "id": service.settings.name,
            "object": "model",
            "created": self._started,
            "owned_by": "surestep",
            "makes_video": makes_video,
            "inputs": info.inputs,
            "loras": info.loras,
            "size": size_text(info.size),
            **({"num_frames": info.frames, "fps": info.fps} if makes_video else {}),
        }

    async def refuse(self) -> None:
        service = self._service
        remedy = (
            "videos; use /v1/videos" if service.backend.makes_video else "images; use /v1/images/generations"
        )
        raise errors.bad_request(f"{service.settings.name} makes {remedy}", "model")


def _add_error_handlers(app: FastAPI, service: Service) -> None:
    async def answer(http: Http, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            message = f"{error.detail}: {http.method} {shorten(http.url.path)}"
            error = ApiError(
                error.status_code, "not_found" if error.status_code == 404 else "invalid_request", message
            )
        elif isinstance(error, RequestValidationError):
            problem = error.errors()[0]
            name = problem["loc"][-1]
            error = errors.bad_request(
                f"{name} cannot be {shorten(problem['input'])}: {problem['msg']}", name
            )
        elif isinstance(error, ClientDisconnect):
            error = errors.cancelled()
        return service.explain(error).response()

    for cls in (SurestepError, HTTPException, RequestValidationError, ClientDisconnect, Exception):
        app.add_exception_handler(cls, answer)


async def _keep_house(service: Service, images: Images, jobs: VideoJobs | None) -> None:
    while service.state == "loading":
        await asyncio.sleep(0.05)
    while service.state == "ready":
        try:
            if jobs:
                jobs.delete_expired()
                jobs.resume()  # Also any whose end could not be stored, as on a full disk.
            await asyncio.to_thread(images.delete_expired)
        except Exception:
            log.exception("Housekeeping failed, and will be tried again")
        await asyncio.sleep(min(_HOUSEKEEPING_SECONDS, service.settings.keep_seconds))
