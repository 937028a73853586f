"""The Responses API, client and server."""
