"""The native engine: an agent on each end."""
