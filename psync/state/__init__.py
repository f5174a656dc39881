"""What psync remembers between runs, in the XDG state folder."""
