"""A gunicorn config file: gunicorn -c gunicorn_hook.py plain_app:wsgi"""

from worker_killer.gunicorn import install

workers = 2

install(globals(), max_requests=100, max_memory="512MiB")  # call last, so that it wraps any hooks defined above
