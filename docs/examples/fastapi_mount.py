"""JAC and the Responses API under /ai, inside a FastAPI application.

JAC_API_KEY=secret uvicorn fastapi_mount:api
JAC_API_KEY=secret jac-proto ask ws://127.0.0.1:8000/ai trilobite
"""

import os

from fastapi import FastAPI

from jac_bindings.asgi import App

FOSSILS = {"trilobite": "Cambrian", "coelophysis": "Triassic"}


async def curator(request):
    for word in request.message.text.lower().split():
        if word in FOSSILS:
            yield f"{word}: {FOSSILS[word]}\n"


jac = App(curator, keys=os.environ["JAC_API_KEY"], files="uploads")
api = FastAPI(lifespan=jac.lifespan)
api.mount("/ai", jac)


@api.get("/fossils")
async def fossils():
    return FOSSILS
