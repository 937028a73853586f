"""Bindings of the jac_proto engine to asyncio, trio, threads and ASGI."""
