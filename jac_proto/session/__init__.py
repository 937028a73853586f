"""JAC sessions for both roles, over whole messages and over bytes."""
