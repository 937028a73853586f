"""What all the connections of one server share, under `serve` or ASGI."""
