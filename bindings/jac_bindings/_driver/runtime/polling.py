"""Sockets for trio and threads, which offer only a wait until a socket is ready."""

import contextlib
import socket
import threading
from abc import abstractmethod

from jac_bindings._driver.runtime.base import (
    AsyncFunction,
    Attach,
    Cancel,
    Event,
    Receiver,
    Runtime,
    read_buffer,
)


class PollingRuntime(Runtime):
    """A runtime that works on bare non-blocking sockets."""

    @abstractmethod
    async def ready(self, sock: socket.socket, writing: bool) -> None:
        """Wait until `sock` can be read, or written."""

    async def accept(self, listener: socket.socket) -> socket.socket:
        while True:
            await self.ready(listener, False)
            with contextlib.suppress(BlockingIOError):
                return listener.accept()[0]

    async def open_stream(self, sock: socket.socket, receiver: Receiver, attach: Attach) -> None:
        SocketStream(self, sock, receiver, attach)


class SocketStream:
    """A `Stream` on a non-blocking socket.

    One task reads for as long as the socket is open. A write goes straight to the kernel, and a
    second task is started only to send what did not fit.
    """

    def __init__(
        self, rt: PollingRuntime, sock: socket.socket, receiver: Receiver, attach: Attach
    ) -> None:
        self.busy = False
        self._rt = rt
        self._sock = sock
        self._resumed: Event | None = None
        self._lock = threading.Lock()
        self._tasks: dict[object, Cancel] = {}
        self._aborted = False
        self._receiver = receiver
        attach(self)
        self._spawn(self._read)

    def write(self, data: bytes | bytearray) -> None:
        try:
            sent = self._sock.send(data)
        except OSError:  # The socket is full or broken, and the writing task finds out which.
            sent = 0
        if sent < len(data):
            self.busy = True
            self._spawn(lambda: self._write(memoryview(data)[sent:]))

    def write_eof(self) -> None:
        with contextlib.suppress(OSError):
            self._sock.shutdown(socket.SHUT_WR)

    def pause(self, paused: bool) -> None:
        resumed, self._resumed = self._resumed, self._rt.event() if paused else None
        if resumed:
            resumed.set()

    def redirect(self, receiver: Receiver) -> None:
        self._receiver = receiver

    def abort(self) -> None:
        with self._lock:
            self._aborted = True
            with contextlib.suppress(OSError):
                self._sock.shutdown(socket.SHUT_RDWR)
            for cancel in self._tasks.values():
                cancel()
            self._close_if_unused()

    def _spawn(self, function: AsyncFunction[None]) -> None:
        async def task() -> None:
            try:
                await function()
            finally:
                with self._lock:
                    del self._tasks[function]
                    self._close_if_unused()

        with self._lock:
            if not self._aborted:
                self._tasks[function] = self._rt.spawn(task)

    def _close_if_unused(self) -> None:
        # The socket stays open while a task waits on it, or that task could wake up on a descriptor
        # that has been reused for another connection.
        if self._aborted and not self._tasks:
            self._sock.close()

    async def _read(self) -> None:
        buffer = read_buffer()
        while True:
            while resumed := self._resumed:
                await resumed.wait()
            if not await self._read_once(buffer):
                return

    async def _read_once(self, buffer: memoryview) -> bool:
        await self._rt.ready(self._sock, False)
        return self._receive(buffer)

    def _receive(self, buffer: memoryview) -> bool:
        """Pass on what has arrived, and return False if the stream has ended."""
        try:
            size = self._sock.recv_into(buffer, self._receiver.read_size)
        except BlockingIOError:
            return True
        except OSError:
            size = 0
        if size:
            self._receiver.on_data(self, buffer[:size])
        else:
            self._receiver.on_eof(self)
        return bool(size)

    async def _write(self, rest: memoryview) -> None:
        while rest:
            try:
                await self._rt.ready(self._sock, True)
                rest = rest[self._sock.send(rest) :]
            except BlockingIOError:
                continue
            except OSError:
                break  # The reading task reports the loss, after any bytes that did arrive.
        self.busy = False
        self._receiver.on_drained()
