"""Turns finished steps into messages for the supervisor."""
