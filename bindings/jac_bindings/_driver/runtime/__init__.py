"""One interface for tasks, threads, timers and sockets, on asyncio, trio or plain threads."""
