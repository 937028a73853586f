"""Pure state machines for JAC-1.1, the Responses API and UAI-1."""
