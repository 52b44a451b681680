"""Readings of the operating system: memory, the container, processes and sockets."""
