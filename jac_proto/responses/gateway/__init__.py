"""The gateway's rules: what goes to an upstream, and what a JAC client gets of its reply."""
