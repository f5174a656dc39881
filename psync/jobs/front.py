"""What jobs need of the command line, which lies above them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from psync.events import Event, Summary
from psync.options import Location, Options


class Sync(Protocol):
    """A parsed command line."""

    @property
    def sources(self) -> tuple[Location, ...]: ...

    @property
    def dest(self) -> Location | None: ...

    @property
    def options(self) -> Options: ...


class Output(Protocol):
    """Prints what one sync's flags ask for, and its failure."""

    wants_changes: bool

    def on_event(self, event: Event) -> None: ...

    def finish(self, summary: Summary) -> None: ...


@dataclass(frozen=True)
class Front:
    parse: Callable[[Sequence[str]], Sync]  # raises PsyncError
    locate: Callable[[str], Location]  # one path argument
    show: Callable[[Any], Output]  # of what `parse` gave
    complain: Callable[[str], None]  # a line on standard error
    remark: Callable[[str], None]  # the same, only for someone who is watching
    escape: Callable[[str], str]  # makes text safe to read
