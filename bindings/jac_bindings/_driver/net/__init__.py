"""Sockets: dialling, TLS, and the link that feeds a machine."""
