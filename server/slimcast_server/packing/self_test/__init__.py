"""The server's side of the self-test, with which a device proves its runtime."""
