"""File transfer: offers, credit, digests and resume."""
