"""Checks on a request: who sent it, and how large it is."""

from __future__ import annotations

import hmac
from http import HTTPStatus

from starlette.requests import ClientDisconnect, Request

from draftgram.kernels.errors import DraftgramError


class Refusal(DraftgramError):
    def __init__(self, message: str, status: HTTPStatus = HTTPStatus.BAD_REQUEST) -> None:
        super().__init__(message)
        self.status = status


def check_bearer(request: Request, api_key: str) -> None:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    # Starlette decodes headers as Latin-1, so this gives back the bytes that were sent.
    sent = token.strip(" ").encode("latin-1")
    if scheme.lower() != "bearer" or not hmac.compare_digest(sent, api_key.encode()):
        raise Refusal("the bearer token is missing or wrong", HTTPStatus.UNAUTHORIZED)


async def read_body(request: Request, max_bytes: int) -> bytearray:
    too_large = Refusal(
        f"the body is larger than {max_bytes:,} bytes", HTTPStatus.REQUEST_ENTITY_TOO_LARGE
    )
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and float(declared) > max_bytes:
        raise too_large
    body = bytearray()
    try:
        async for chunk in request.stream():
            if len(body) + len(chunk) > max_bytes:
                raise too_large
            body += chunk
    except ClientDisconnect:
        raise Refusal("the client left before the end of the body") from None
    return body
