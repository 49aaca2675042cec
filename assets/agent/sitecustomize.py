"""Starts dstop's agent in every Python process of a job, then runs the file that this one hides.

Any interpreter that the job starts reads this, so it keeps to syntax that all of them know.
"""

import os
import sys


def _start():  # type: () -> None
    here = os.path.dirname(os.path.abspath(__file__))
    socket = os.environ.get("DSTOP_AGENT_SOCKET")
    try:
        if socket and sys.version_info >= (3, 8):
            from dstop_agent import arm

            arm(socket)
    except Exception as error:
        sys.stderr.write("dstop: the agent could not start, and the job goes on: %r\n" % error)
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    this = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if "sitecustomize" not in str(error):
            raise
    finally:
        sys.modules.setdefault("sitecustomize", this)


_start()
