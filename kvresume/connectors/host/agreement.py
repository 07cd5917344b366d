"""Gives all ranks of an engine one share of host memory: the one that the first of them planned.

A later rank's own plan would be smaller, since the earlier ranks have taken their memory by then.
"""

import socket
import threading
from contextlib import suppress

import msgspec
from tenacity import retry, retry_if_exception_type, stop_after_delay, wait_fixed

from kvresume.connectors.host.peers import (
    address_of,
    bound_socket,
    require_same_user,
    stop_listening,
)
from kvresume.connectors.host.share import Share

ANSWER_SECONDS = 30.0
_MAX_ANSWER_BYTES = 1024


class Agreement:
    """The rank that binds the engine's socket first tells the others its share, from a thread."""

    def __init__(self, name: str, planned: Share) -> None:
        """A rank that gets no answer keeps the share that it ``planned``."""
        self.share = planned
        self._listener: socket.socket | None = None
        try:
            self._listener = listener = bound_socket(name, socket.SOCK_SEQPACKET)
        except OSError:
            with suppress(OSError, msgspec.DecodeError):
                self.share = _ask(name)
        else:
            listener.listen()
            threading.Thread(None, self._answer, "kvresume-agree", [listener], daemon=True).start()

    def close(self) -> None:
        """Call once every rank has its share."""
        if self._listener:
            stop_listening(self._listener)

    def _answer(self, listener: socket.socket) -> None:
        with suppress(OSError):  # it was closed
            while True:
                connection, _ = listener.accept()
                with suppress(OSError), connection:
                    require_same_user(connection)
                    connection.send(msgspec.msgpack.encode(self.share))


@retry(  # the first rank has bound its socket, and is about to listen
    retry=retry_if_exception_type(ConnectionRefusedError),
    stop=stop_after_delay(2),
    wait=wait_fixed(0.01),
    reraise=True,
)
def _ask(name: str) -> Share:
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
        connection.settimeout(ANSWER_SECONDS)
        connection.connect(address_of(name))
        require_same_user(connection)
        return msgspec.msgpack.decode(connection.recv(_MAX_ANSWER_BYTES), type=Share)
