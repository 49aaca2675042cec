"""The connection, patching, and the guard that keeps the agent's errors from the job."""
