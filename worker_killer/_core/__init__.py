"""Settings, events, the log, the `stopping` token and the request counter."""
