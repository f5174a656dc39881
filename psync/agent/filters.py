"""rsync's filter rules."""

from typing import NamedTuple


class Rule(NamedTuple):
    text: bytes
