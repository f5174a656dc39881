"""rsync's command line, at the speed of the link."""
