"""The ways to list an end and to move work items: native agents, rsync, SFTP."""
