"""Holds every message that the agent sends in a test to the schema of the supervisor's types."""

import json
from pathlib import Path

import jsonschema

SCHEMA = json.loads((Path(__file__).parents[1] / "vectors/protocol.schema.json").read_text())
EVENT, PROCESS_MESSAGE = (
    jsonschema.Draft202012Validator({**root, "$defs": SCHEMA["$defs"]})
    for root in SCHEMA["prefixItems"]
)


def shape(value):
    """What the schema can tell apart, so that a thousand steps are checked once."""
    if isinstance(value, dict):
        return frozenset((key, shape(item)) for key, item in value.items())
    if isinstance(value, list):
        return "list", frozenset(map(shape, value))
    return (type(value), value < 0) if isinstance(value, int | float) else value


class Messages:
    def __init__(self):
        self.by_shape = {}

    def listen(self):
        from dstop_agent.health.link import link
        from dstop_agent.runtime import connection

        connection._encode = self._keeping(connection._encode, EVENT)
        link.send = self._keeping(link.send, PROCESS_MESSAGE)

    def _keeping(self, function, validator):
        def keep(message):
            sent = json.loads(json.dumps(message))
            self.by_shape[shape(sent)] = sent, validator
            return function(message)

        return keep

    def check(self):
        for message, validator in list(self.by_shape.values()):
            validator.validate(message)
