"""This process's socket to the supervisor, for the protocol's `ProcessMessage`. It never blocks."""

from __future__ import annotations

import os
from _thread import RLock

# Importing `typing`, `json` or `socket` would slow the start of every Python process in the job.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from socket import socket

#: While this many bytes wait for a supervisor that does not read, new messages are dropped.
_MOST_UNSENT = 1 << 20


class Link:
    def __init__(self) -> None:
        self.path = ""
        self.socket: socket | None = None
        self._unsent = b""
        self._has_tried = False
        self._lock = RLock()

    def open(self) -> None:
        """Connects, unless that was tried before. Without a supervisor the link stays closed."""
        if self._has_tried:
            return
        import socket

        self._has_tried = True
        try:
            self.socket = socket.socket(socket.AF_UNIX)
            self.socket.setblocking(False)
            self.socket.connect(self.path)
        except OSError:
            self.close()
        # A cluster may give the launcher itself a `RANK`, but only its workers a `LOCAL_RANK`.
        rank = os.environ.get("RANK", "") if "LOCAL_RANK" in os.environ else ""
        identity = {"pid": os.getpid(), "parent": os.getppid()}
        self.send({"started": {**identity, "rank": int(rank) if rank.isdecimal() else None}})

    def send(self, message: object) -> None:
        self.open()
        import json
        import socket

        line = json.dumps(message, ensure_ascii=False).encode(errors="replace") + b"\n"
        with self._lock:
            if self.socket is None:
                return
            if len(self._unsent) < _MOST_UNSENT:
                self._unsent += line
            try:
                # A job may have made SIGPIPE fatal.
                sent = self.socket.send(self._unsent, getattr(socket, "MSG_NOSIGNAL", 0))
                self._unsent = self._unsent[sent:]
            except BlockingIOError:
                pass
            except OSError:
                self.close()

    def is_alive(self) -> bool:
        """Whether the supervisor is still there. It never writes, so only its end can be read."""
        if self.socket is None or not os.path.exists(self.path):
            return False
        try:
            return self.socket.recv(1) != b""
        except OSError as error:
            return isinstance(error, BlockingIOError)

    def close(self) -> None:
        if self.socket is not None:
            self.socket.close()
        self.socket = None

    def after_fork(self) -> None:
        """Gives up a forked child's copy of the socket, which would hide the parent's exit."""
        self.close()
        self._unsent, self._has_tried, self._lock = b"", False, RLock()


link = Link()
