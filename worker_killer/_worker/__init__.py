"""One worker: its start-up, its lifecycle, its drain and its server's stop signal. Start with `lifecycle`."""
