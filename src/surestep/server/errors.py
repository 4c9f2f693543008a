"""Failures in OpenAI's form."""

from typing import Any

from fastapi.responses import JSONResponse

from surestep.errors import NonFiniteError, SurestepError
from surestep.generation.messages import OutOfMemoryError, RequestError

# The API's names for the fields of a `Request`, where they differ.
_NAMES = {
    "steps": "num_inference_steps",
    "frames": "num_frames",
    "count": "n",
    "guidance": "guidance_scale",
    "set": "an extra field",
    "controlnet": "a server with a ControlNet",
}


class ApiError(SurestepError):
    def __init__(
        self, status: int, code: str, message: str, param: str | None = None, retry_after: int | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.message = status, code, message
        self.param, self.retry_after = param, retry_after

    def body(self) -> dict[str, Any]:
        is_ours = self.status >= 500
        kind = (
            "server_error"
            if is_ours
            else "rate_limit_error"
            if self.status == 429
            else "invalid_request_error"
        )
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> JSONResponse:
        # OpenAI's client sends a failed request three times, unless it is told that the failure would recur.
        headers = {"retry-after": str(self.retry_after)} if self.retry_after else {"x-should-retry": "false"}
        if self.status == 401:
            headers["www-authenticate"] = "Bearer"
        return JSONResponse(self.body(), self.status, headers)


def bad_request(message: str, param: str | None = None) -> ApiError:
    return ApiError(400, "invalid_request", message, param)


def unavailable(code: str, message: str) -> ApiError:
    return ApiError(503, code, message, retry_after=5)


def cancelled() -> ApiError:
    return ApiError(499, "cancelled", "the client cancelled the request")


def spell(field: str) -> str:
    return _NAMES.get(field, field)


def explain(error: Exception, model: str, name: str) -> ApiError:
    """The result keeps no traceback, which could hold tensors. It calls the folder `model` by its `name`."""
    if isinstance(error, ApiError):
        return ApiError(error.status, error.code, error.message, error.param, error.retry_after)
    if not isinstance(error, SurestepError):
        return ApiError(500, "internal_error", f"the server failed with {type(error).__name__}; see its log")
    if not isinstance(error, RequestError):
        code = "non_finite" if isinstance(error, NonFiniteError) else "generation_failed"
        return ApiError(500, code, str(error))
    message = error.message.render(spell)
    if message.startswith(f"{model} "):
        message = name + message.removeprefix(model)
    if isinstance(error, OutOfMemoryError):
        return ApiError(500, "out_of_memory", message)
    params = (param for param in map(spell, error.message.fields) if param.isidentifier())
    return bad_request(message, next(params, None))
