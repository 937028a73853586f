"""A listening server, and what its connections share."""
