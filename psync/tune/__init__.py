"""Measurements in, connections and channels out. No I/O and no clock."""
