"""Tells the supervisor whether a process of the job lives, and how it ends.

This layer uses only the standard library, so it works before torch is imported, in launchers and
loader workers, and after the rest of the agent has turned itself off.
"""
