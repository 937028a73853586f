"""JAC-1.1 on the wire. Every choice that the guide leaves to us is made in this package."""
