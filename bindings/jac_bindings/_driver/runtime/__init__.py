"""Waiting, on asyncio, trio or threads."""
