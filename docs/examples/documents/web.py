"""The pipeline's page and its routes. Run it with `uvicorn web:api`, and open localhost:8000.

It has no login. A real site takes the tenant from the session, and checks whose document it is.
"""

import asyncio
from pathlib import Path
from typing import Annotated
from uuid import UUID, uuid4

import pipeline
from fastapi import FastAPI, HTTPException, Query, Request
from fastapi.responses import FileResponse, JSONResponse

import stowq

MAX_UPLOAD_BYTES = 1_000_000

api = FastAPI()


@api.exception_handler(stowq.NotFound)
def unknown(request: Request, error: stowq.NotFound) -> JSONResponse:
    return JSONResponse({"detail": "there is no such document"}, status_code=404)


@api.get("/")
def page() -> FileResponse:
    return FileResponse(Path(__file__).with_name("page.html"))


@api.post("/documents", status_code=202)
async def upload(request: Request, tenant: Annotated[str, Query(min_length=1, max_length=100)]):
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_UPLOAD_BYTES:
            raise HTTPException(413, f"an upload may have {MAX_UPLOAD_BYTES:,} bytes")
    document = uuid4()
    await asyncio.to_thread(pipeline.upload, document, tenant, body.decode(errors="replace"))
    return {"url": f"/documents/{document}"}


@api.get("/documents/{document}")
def status(document: UUID):
    return pipeline.status(document)


@api.delete("/documents/{document}", status_code=204)
def cancel(document: UUID) -> None:
    pipeline.cancel(document)


@api.get("/documents/{document}/text")
def text(document: UUID) -> FileResponse:
    if not (merged := pipeline.DATA / f"{document}.txt").exists():
        raise HTTPException(404, "the document is not ready")
    return FileResponse(merged, media_type="text/plain")
