"""A JAC session over a WebSocket from the `websockets` package. It uploads a file and asks.

JAC_API_KEY=secret python over_websockets.py ws://127.0.0.1:8765 notes.txt '/send notes.txt'
"""

import asyncio
import os
import sys
from pathlib import Path
from time import monotonic

from websockets import ConnectionClosed
from websockets.asyncio.client import connect

import jac_proto as jac


async def events(session, websocket):
    """Moves messages both ways, and yields the session's events up to `Closed`."""
    while True:
        session.handle_timer(monotonic())
        session.run_jobs(monotonic())
        for event in (happened := session.events()):
            yield event
        try:
            for message in (outgoing := session.messages_to_send()):
                await websocket.send(message)
            if happened or outgoing:
                continue  # Either may have made new jobs.
            if session.closed:
                await websocket.close(session.close_code)
                return
            deadline = session.next_deadline()
            async with asyncio.timeout(None if deadline is None else deadline - monotonic()):
                message = await websocket.recv()
            session.receive_message(message, monotonic())
        except TimeoutError:
            pass
        except ConnectionClosed as error:
            session.receive_close(jac.ConnectionLost(str(error)), monotonic())


async def main(url, path, question):
    async with connect(
        url + "/jac/v1/session",
        subprotocols=["jac.v1"],
        additional_headers={"Authorization": f"Bearer {os.environ['JAC_API_KEY']}"},
        max_size=jac.Limits().max_message_size,  # The default is too small for a full file chunk.
        compression=None,
    ) as websocket:
        session = jac.ClientSession(monotonic(), inbox=jac.MemoryInbox())
        async for event in events(session, websocket):
            now = monotonic()
            match event:
                case jac.SessionReady():
                    source = jac.MemorySource(Path(path).name, Path(path).read_bytes())
                    session.send_file(source, now)
                case jac.FileDone(transfer) if transfer.sending:
                    session.send_message(question, now, attachments=[transfer])
                case jac.FileDone(file=file):
                    print(f"\nreceived {file.name}, {len(file.data)} bytes")
                case jac.AssistantChunk(content):
                    print(content, end="", flush=True)
                case jac.AssistantDone():
                    session.end(now)
                case jac.FileFailed(error=why) | jac.ErrorMessage(message=why) | jac.Closed(why):
                    if why:
                        return str(why)


sys.exit(asyncio.run(main(*sys.argv[1:])))
