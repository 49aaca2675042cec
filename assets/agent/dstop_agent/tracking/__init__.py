"""Follows each step through forward, backward and the update, and feeds the probes."""
