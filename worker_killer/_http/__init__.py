"""The WSGI and ASGI calls that the middleware instruments, in addition to counting them."""
