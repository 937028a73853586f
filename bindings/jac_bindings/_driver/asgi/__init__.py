"""Both protocols under an ASGI server."""
