"""Waiting, on asyncio, trio or threads, and the lock around a machine."""
