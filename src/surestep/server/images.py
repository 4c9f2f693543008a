"""OpenAI's images API."""

import asyncio
import base64
import json
import re
import secrets
import time
from collections.abc import Coroutine
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from fastapi import Request as Http
from fastapi.responses import FileResponse, JSONResponse, Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from surestep.generation.request import Request
from surestep.generation.writing import encode_image
from surestep.server import uploads
from surestep.server.bodies import read_body
from surestep.server.errors import ApiError, bad_request
from surestep.server.fields import ImageFields, parse, size_text
from surestep.server.model import Output
from surestep.server.queue import Task
from surestep.server.service import Service
from surestep.utils.files import replacing

_FILE_NAME = re.compile(r"image_[0-9a-f]{32}\.(png|jpeg|webp)")
# An older temporary file was left by a process that was killed.
_MAX_WRITE_SECONDS = 3600
_PROGRESS_SECONDS = 0.1
# Proxies close a stream that stays silent.
_KEEP_ALIVE_SECONDS = 15


class Images:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._folder = service.settings.folder / "images"

    async def generate(self, http: Http) -> Response:
        return await self._answer(http, "image_generation")

    async def edit(self, http: Http) -> Response:
        return await self._answer(http, "image_edit")

    async def download(self, name: str) -> Response:
        """It needs no key, since clients fetch a URL without one. Nobody can guess the name."""
        if not (match := _FILE_NAME.fullmatch(name)) or not (self._folder / name).is_file():
            raise ApiError(404, "not_found", "there is no such image; it may have expired")
        return FileResponse(self._folder / name, media_type=f"image/{match[1]}")

    def delete_expired(self) -> None:
        lifetimes = {"image_*": self._service.settings.keep_seconds, ".partial-*": _MAX_WRITE_SECONDS}
        for pattern, seconds in lifetimes.items():
            for path in self._folder.glob(pattern):
                with suppress(FileNotFoundError):
                    if path.stat().st_mtime + seconds <= time.time():
                        path.unlink()

    async def _answer(self, http: Http, kind: str) -> Response:
        with ExitStack() as cleanup:
            task = self._service.admit()
            cleanup.callback(task.close)
            body = await read_body(http, self._service.settings.max_body_bytes)
            fields, request, warnings = await asyncio.to_thread(self._prepare, body, kind == "image_edit")

            async def make() -> dict[str, Any]:
                output = await task.submit(request)
                return await asyncio.to_thread(self._describe, output, fields, warnings, str(http.base_url))

            if fields.stream:
                cleanup.pop_all()
                return _Stream(self._service, task, make(), kind, fields.progress)
            return JSONResponse(await _while_connected(make(), http.receive))

    def _prepare(self, body: dict[str, Any], is_edit: bool) -> tuple[ImageFields, Request, list[str]]:
        service, decoder = self._service, uploads.Decoder()
        fields, warnings = parse(ImageFields, body)
        service.require_model(fields.model)
        if fields.stream and fields.response_format == "url":
            raise bad_request("a stream has its images as b64_json, not as url", "response_format")
        contents = [
            each for name in ("image", "images") for each in uploads.contents_of(body, name, many=True)
        ]
        if is_edit and not contents:
            raise bad_request("an edit needs an image", "image")
        inputs: dict[str, Any] = {
            name: decoder.decode(content, name)
            for name in ("mask", "control_image")
            for content in uploads.contents_of(body, name)
        }
        defaults = service.settings.defaults
        if contents:
            first, *others = (decoder.decode(content, "image") for content in contents)
            inputs |= {"image": first, "more_images": tuple(others) or None}
        # An uploaded image has a size of its own.
        warnings += fields.settle(service.info, replace(defaults, size=None) if inputs else defaults)
        request = fields.to_request(defaults.model, **inputs)
        service.backend.check(request)
        return fields, request, warnings

    def _describe(
        self, output: Output, fields: ImageFields, warnings: list[str], base_url: str
    ) -> dict[str, Any]:
        result, data = output.result, []
        for index, [image] in enumerate(result.clips):
            settings = result.settings | ({"index": index} if fields.n > 1 else {})
            content = encode_image(image, fields.output_format, fields.output_compression, settings)
            if fields.response_format == "url":
                data.append({"url": f"{base_url}files/{self._store(content, fields.output_format).name}"})
            else:
                data.append({"b64_json": base64.b64encode(content).decode()})
        return {
            "created": int(time.time()),
            "data": data,
            "output_format": fields.output_format,
            "size": size_text(result.clips[0][0].size),
            "seed": fields.seed,
            "warnings": warnings + output.warnings,
        }

    def _store(self, content: bytes, suffix: str) -> Path:
        path = self._folder / f"image_{secrets.token_hex(16)}.{suffix}"
        with replacing(path, is_shared=True) as partial:
            partial.write_bytes(content)
        return path


async def _while_connected(work: Coroutine[Any, Any, Any], receive: Receive) -> Any:
    """Raises `ClientDisconnect` as soon as the client leaves. The body must have been read."""
    working, leaving = asyncio.ensure_future(work), asyncio.ensure_future(receive())
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        working.cancel()
        leaving.cancel()


class _Stream(Response):
    """Server-sent events. `StreamingResponse` may notice only at its next write that the client left."""

    media_type = "text/event-stream"

    def __init__(
        self, service: Service, task: Task, work: Coroutine[Any, Any, Any], kind: str, tells_progress: bool
    ) -> None:
        self._service, self._task, self._work = service, task, work
        self._kind, self._tells_progress = kind, tells_progress
        self.status_code, self.background = 200, None
        self.init_headers({"cache-control": "no-cache", "x-accel-buffering": "no"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        working = asyncio.ensure_future(self._work)
        working.add_done_callback(lambda _: self._task.close())  # A slow reader must not keep its place.
        try:
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            with suppress(ClientDisconnect):
                await _while_connected(self._tell(working, send), receive)
                await send({"type": "http.response.body"})
        finally:
            working.cancel()

    async def _tell(self, working: asyncio.Future[dict[str, Any]], send: Send) -> None:
        async def write(text: str) -> None:
            await send({"type": "http.response.body", "body": f"{text}\n\n".encode(), "more_body": True})

        async def emit(event: str, fields: dict[str, Any]) -> None:
            name = f"{self._kind}.{event}"
            await write(f"event: {name}\ndata: {json.dumps({'type': name} | fields)}")

        told, told_at = 0, time.monotonic()
        while not (await asyncio.wait([working], timeout=_PROGRESS_SECONDS))[0]:
            if self._tells_progress and self._task.progress != told:
                await emit("progress", {"progress": (told := self._task.progress)})
            elif time.monotonic() - told_at > _KEEP_ALIVE_SECONDS:
                told_at = time.monotonic()
                await write(": waiting")
        try:
            answer = working.result()
        except Exception as error:
            await write(f"event: error\ndata: {json.dumps(self._service.explain(error).body())}")
            return
        images, answer["created_at"] = answer.pop("data"), answer.pop("created")
        for image in images:
            await emit("completed", answer | image)
