"""The one process in each pool that decides. Start with `coordinator`, and then read `scheduling`."""
