"""rsync's command line, at the speed of the link."""

from psync.version import __version__

TYPE_CHECKING = False  # every agent process imports this package, so it imports nothing, not even typing
if TYPE_CHECKING:
    from psync.api import SyncError, sync
    from psync.events import Counts, Summary
else:

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module 'psync' has no attribute '{name}'")
        import importlib

        return getattr(importlib.import_module("psync.events" if name in ("Counts", "Summary") else "psync.api"), name)

    def __dir__():
        return list(__all__)


__all__ = ["Counts", "Summary", "SyncError", "__version__", "sync"]
