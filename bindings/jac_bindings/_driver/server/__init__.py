"""A listening server, and the connections that it accepts."""
