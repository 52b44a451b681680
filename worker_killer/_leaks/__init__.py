"""The leak report: which route or job retains memory and, in `diagnosis`, which variable references it.

A `recorder` in each growing worker splits its traffic into short windows, and records for each the change in malloc's
allocated bytes and the routes that ran. The windows go to `window_store`, and `report` fits bytes per request to them.
"""
