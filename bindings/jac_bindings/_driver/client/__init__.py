"""The JAC and Responses clients, written once for every runtime."""
