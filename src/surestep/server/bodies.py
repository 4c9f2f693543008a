"""Read a request's JSON or multipart body, up to a limit, into one dict."""

import asyncio
import json
import re
from typing import Any

from fastapi import Request
from starlette.datastructures import UploadFile
from starlette.types import Message

from surestep.server.errors import ApiError, bad_request
from surestep.utils.sizes import format_size

# An upload holds a place in the queue, so a stalled one must end.
IDLE_SECONDS = 30
_MAX_PARTS = 100


async def read_body(http: Request, max_bytes: int) -> dict[str, Any]:
    """Uploaded files become bytes, `image[]` a list, and `lora[name]` a key of a dict."""
    http = _limited(http, max_bytes)
    if http.headers.get("content-type", "").startswith("multipart/form-data"):
        return await _read_form(http)
    try:
        body = json.loads(await http.body())
    except (ValueError, RecursionError) as error:
        raise bad_request(f"the body is neither JSON nor multipart/form-data: {error}") from error
    if not isinstance(body, dict):
        raise bad_request('the body must be a JSON object, such as {"prompt": "a lighthouse"}')
    return body


def _limited(http: Request, max_bytes: int) -> Request:
    received = 0

    def require_within(nbytes: int) -> None:
        if nbytes > max_bytes:
            raise ApiError(413, "body_too_large", f"the body is over the limit of {format_size(max_bytes)}")

    async def receive() -> Message:
        nonlocal received
        try:
            message = await asyncio.wait_for(http.receive(), IDLE_SECONDS)
        except asyncio.TimeoutError:
            raise ApiError(408, "upload_stalled", f"no part of the body came for {IDLE_SECONDS} s") from None
        received += len(message.get("body", b""))
        require_within(received)
        return message

    require_within(int(http.headers.get("content-length", 0)))
    return Request(http.scope, receive)


async def _read_form(http: Request) -> dict[str, Any]:
    values: dict[str, list[Any]] = {}
    objects: dict[str, dict[str, Any]] = {}
    async with http.form(max_files=_MAX_PARTS, max_fields=_MAX_PARTS) as form:
        for name, part in form.multi_items():
            value = await part.read() if isinstance(part, UploadFile) else part
            if value == "":  # How a form says that a field was left out.
                continue
            if member := re.fullmatch(r"(\w+)\[([a-z_]+)\]", name):
                objects.setdefault(member[1], {})[member[2]] = value
            else:
                values.setdefault(re.sub(r"\[\d*\]$", "", name), []).append(value)
    return {name: each[0] if len(each) == 1 else each for name, each in values.items()} | objects
