"""Lets the ranks of a host copy from each other's memory, so that equal pages are held once.

Each rank maps its peers' buffers. To borrow pages it connects to a peer's socket, names them, and
learns their offsets. The peer keeps them in place until that connection closes, however it closes.
"""

import io
import os
import socket
import struct
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress

import msgspec
import torch

from kvresume.bridge.manifest import Page
from kvresume.connectors.host.buffer import HostBuffer
from kvresume.connectors.host.memory import FoundPages, HostMemory, Loan

ANSWER_SECONDS = 2.0
RETRY_SECONDS = 0.1
_LENGTH = struct.Struct("I")
_CREDENTIALS = struct.Struct("iII")  # process, user, group
_Request = tuple[str, list[Page]]
"""A request's id and its pages. An empty message asks for the buffer instead."""


class Lender:
    """Serves the rank's peers, on a thread for each loan."""

    def __init__(self, name: str, host: HostMemory) -> None:
        self._host = host
        self._listener = bound_socket(name, socket.SOCK_STREAM)
        self._listener.listen()
        threading.Thread(target=self._accept, name="kvresume-lend", daemon=True).start()

    def close(self) -> None:
        stop_listening(self._listener)

    def _accept(self) -> None:
        while self._listener.fileno() >= 0:
            try:
                connection, _ = self._listener.accept()
                threading.Thread(
                    target=self._serve, args=(connection,), name="kvresume-lend", daemon=True
                ).start()
            except (OSError, RuntimeError):  # no descriptor or thread: the peer reads the store
                time.sleep(RETRY_SECONDS)

    def _serve(self, connection: socket.socket) -> None:
        with suppress(OSError), connection, connection.makefile("rb") as incoming:
            connection.settimeout(None)  # whatever the default is: only the peer may end its loan
            require_same_user(connection)
            if not (message := _receive(incoming)):
                socket.send_fds(connection, [b"."], [self._host.buffer.fd])
                return
            loan = self._host.lend(*msgspec.msgpack.decode(message, type=_Request))
            try:
                _send(connection, msgspec.msgpack.encode(loan.found))
                incoming.read()
            finally:
                loan.give_back()


class Peer:
    """Another rank's host memory. Any thread may borrow from it."""

    def __init__(self, name: str, device: torch.device) -> None:
        """Raises ``OSError`` or ``MemoryError`` if its buffer can't be used from here."""
        self._name = name
        with socket.socket(socket.AF_UNIX) as connection:
            self._ask(connection, b"")
            _, fds, *_ = socket.recv_fds(connection, 1, 1)
        if not fds:
            raise ConnectionError("a peer sent no memory")
        self.buffer = HostBuffer(os.fstat(fds[0]).st_size, fds[0])
        if failure := self.buffer.pin(device):
            self.buffer.close()
            raise MemoryError(failure)

    def lend(self, request_id: str, pages: Sequence[Page]) -> Loan:
        """Borrow pages. If the peer doesn't answer, the loan has none of them."""
        with suppress(OSError), ExitStack() as opened:
            connection = opened.enter_context(socket.socket(socket.AF_UNIX))
            self._ask(connection, msgspec.msgpack.encode((request_id, pages)))
            with connection.makefile("rb") as incoming:
                found = msgspec.msgpack.decode(_receive(incoming), type=FoundPages)
            return Loan(self.buffer, found, opened.pop_all().close)
        return Loan.of_nothing(self.buffer, pages)

    def _ask(self, connection: socket.socket, message: bytes) -> None:
        connection.settimeout(ANSWER_SECONDS)
        connection.connect(address_of(self._name))
        require_same_user(connection)
        _send(connection, message)


def address_of(name: str) -> str:
    """An address in Linux's abstract namespace, where a killed engine leaves nothing behind."""
    return f"\0kvresume-{name}"


def bound_socket(name: str, kind: socket.SocketKind) -> socket.socket:
    """Raises ``OSError`` if the name is taken."""
    listener = socket.socket(socket.AF_UNIX, kind)
    try:
        listener.bind(address_of(name))
    except OSError:
        listener.close()
        raise
    return listener


def stop_listening(listener: socket.socket) -> None:
    """Closing it alone wouldn't wake the thread that waits in ``accept``."""
    with suppress(OSError), listener:
        listener.shutdown(socket.SHUT_RDWR)


def require_same_user(connection: socket.socket) -> None:
    """An abstract socket has no permissions, so each side checks the other's user."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    if _CREDENTIALS.unpack(credentials)[1] != os.geteuid():
        raise PermissionError("another user's process is at the other end")


def _send(connection: socket.socket, message: bytes) -> None:
    connection.sendall(_LENGTH.pack(len(message)) + message)


def _receive(incoming: io.BufferedReader) -> bytes:
    (length,) = _LENGTH.unpack(_read(incoming, _LENGTH.size))
    return _read(incoming, length)


def _read(incoming: io.BufferedReader, length: int) -> bytes:
    if len(data := incoming.read(length)) < length:
        raise ConnectionError("a peer hung up")
    return data
