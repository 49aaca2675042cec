"""The socket to the supervisor. Two threads serve it, so that training never waits for it."""

from __future__ import annotations

import json
import math
import queue
import socket
import sys
import threading
from collections import deque
from contextlib import suppress
from typing import Any

REPORT_EVERY_S = 0.25
TIMEOUT_S = 5.0
STEPS_KEPT = 10_000
EVENTS_KEPT = 1_000


def real(value: float | None) -> float | str | None:
    """Spells a non-finite number as a string, since strict JSON cannot represent it."""
    if value is None or math.isfinite(value):
        return value
    return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"


class Connection:
    def __init__(self, path: str, hello: dict[str, Any]) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.settimeout(TIMEOUT_S)
        try:
            self._socket.connect(path)
        except OSError:
            self._socket.close()
            raise
        self._socket.settimeout(None)
        self._lock = threading.Lock()
        self._wake = threading.Event()
        self._events: list[Any] = [{"hello": hello}]
        self._steps: deque[object] = deque(maxlen=STEPS_KEPT)
        self._sample: object = None
        self._dropped = 0
        self._closing = False
        self.lost = False
        #: The supervisor's commands. `None` follows the last, when the supervisor is gone.
        self.commands: queue.SimpleQueue[dict[str, Any] | None] = queue.SimpleQueue()
        self._writer = threading.Thread(target=self._write, name="dstop-writer", daemon=True)
        self._writer.start()
        threading.Thread(target=self._read, name="dstop-reader", daemon=True).start()

    @property
    def is_behind(self) -> bool:
        """Whether the queue is backed up, so that events that can be resent later should wait."""
        return len(self._events) > EVENTS_KEPT // 10

    def send(self, event: object) -> None:
        """Queues an event after the pending report, whose indices the event may change."""
        with self._lock:
            self._queue_report()
            self._events.append(event)
        if len(self._events) > EVENTS_KEPT:
            self._lose()
        self._wake.set()

    def offer(self, event: object) -> None:
        """Queues an event that a later one makes up for, unless the queue is backed up."""
        if not self.is_behind:
            with self._lock:
                self._events.append(event)

    def report_step(self, step: object) -> None:
        with self._lock:
            self._steps.append(step)

    def report_sample(self, sample: object) -> None:
        with self._lock:
            if self._sample is not None:
                self._queue_report()
            if self.is_behind:
                self._dropped += 1
            else:
                self._sample = sample

    def close(self, wait: bool) -> None:
        self.send("done")
        self._closing = True
        self._wake.set()
        if wait:
            self._writer.join(TIMEOUT_S)

    def disown(self) -> None:
        """Closes this process's descriptor. A forked child's would hide the parent's exit."""
        with suppress(OSError):
            socket.close(self._socket.detach())

    def _queue_report(self) -> None:
        if self._steps or self._sample is not None:
            report = {"steps": list(self._steps), "sample": self._sample, "dropped": self._dropped}
            self._events.append({"report": report})
            self._steps.clear()
            self._sample = None

    def _write(self) -> None:
        try:
            while not self.lost:
                self._wake.wait(REPORT_EVERY_S)
                self._wake.clear()
                last = self._closing
                with self._lock:
                    self._queue_report()
                    events, self._events = self._events, []
                if events:
                    lines = "".join(_encode(event) + "\n" for event in events)
                    # A job may have made SIGPIPE fatal, and a path may hold lone surrogates.
                    flags = getattr(socket, "MSG_NOSIGNAL", 0)
                    self._socket.sendall(lines.encode(errors="replace"), flags)
                if last:
                    return
        except OSError:
            return
        except Exception as error:
            print(f"dstop: the agent cannot report, and turns off: {error!r}", file=sys.stderr)
        finally:
            self._lose()

    def _read(self) -> None:
        with suppress(Exception):
            rest = b""
            while chunk := self._socket.recv(65536):
                *lines, rest = (rest + chunk).split(b"\n")
                for line in lines:
                    self.commands.put(json.loads(line))
        self._lose()

    def _lose(self) -> None:
        self.lost = True
        self.commands.put(None)
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)


_encode = json.JSONEncoder(
    ensure_ascii=False, check_circular=False, allow_nan=False, separators=(",", ":")
).encode
