"""Flags to options; events to progress, lines and JSON; errors to exit codes."""
