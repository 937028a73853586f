"""The private transports under both protocols: HTTP/1.1 and WebSocket."""
