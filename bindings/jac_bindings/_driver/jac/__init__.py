"""JAC sessions, client and server."""
