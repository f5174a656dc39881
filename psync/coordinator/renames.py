"""Files that only the destination has, which may be new files of the source under their old names."""

from psync.agent.messages import Folder
from psync.coordinator.march import Pair
from psync.engines.opening import Opened
from psync.options import Options


class Leftovers:
    def __init__(self, options: Options, opened: Opened) -> None:
        self._options = options
        self._opened = opened

    def wants(self, folder: Folder) -> bool:
        """Whether to look into a directory that only the destination has, though nothing is to be deleted."""
        return False

    def note(self, pair: Pair) -> None:
        """Called with each pair whose listings were fetched."""

    def close(self) -> None:
        """Called at the end of the pass."""
