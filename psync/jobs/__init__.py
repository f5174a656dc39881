"""Named jobs: their file, order, hooks, snapshots and status."""
