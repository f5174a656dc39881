"""ssh settings, logins and byte streams."""
