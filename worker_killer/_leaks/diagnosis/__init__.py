"""Leak diagnosis: find what retains the memory that a worker has allocated since its `baseline`.

`heap_scan` sums a sample of the new objects reachable from `roots`, and `exact_scan` and `unnamed` the rest if need be.
`retainers` selects the largest containers, `names` describes them, and `analysis` compares them with allocator
statistics. `objects` reads app objects without running their code.
"""
