"""One adapter for each process in which the coordinator can run. The supervisor has its own."""
