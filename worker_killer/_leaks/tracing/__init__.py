"""Leak tracing: find the app's line and route that add to the container that a diagnosis has named.

`containers` or `counters` measures it in a live worker, `line_tracer` reports the lines across which it grows, `calls`
counts those by request or job, and `trace` runs the three until there is a result.
"""
