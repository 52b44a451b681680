"""A Django app that can fill about 1 GiB with 10 million objects, in several layouts."""

import gc
import os

from django.conf import settings
from django.core.asgi import get_asgi_application
from django.core.wsgi import get_wsgi_application
from django.http import HttpResponse
from django.urls import path

from worker_killer import WorkerKillerMiddleware

OBJECT_COUNT = 10_000_000
retained, retained_list = {}, []


class Invoice:
    def __init__(self, number):
        self.number = number + 1000
        self.customer = f"{number:0150}"
        self.total = number / 7
        self.previous = None


def build_invoice_dict():
    retained.update((f"{number:0100}", Invoice(number)) for number in range(OBJECT_COUNT // 5))


def build_string_list():
    retained_list.extend(f"{number:047}" for number in range(OBJECT_COUNT))


def build_tree_of_small_lists():
    retained_list.extend([[(f"{leaf:0100}",) for leaf in range(125)] for _ in range(200)] for _ in range(200))


def build_linked_chain():
    retained_list.append(None)
    for number in range(OBJECT_COUNT // 4):
        invoice = Invoice(number)
        invoice.previous, retained_list[0] = retained_list[0], invoice


HEAP_LAYOUTS = {
    layout.__name__.removeprefix("build_"): layout
    for layout in (build_invoice_dict, build_string_list, build_tree_of_small_lists, build_linked_chain)
}


def fill_heap(layout):
    gc.disable()  # speeds up allocation
    HEAP_LAYOUTS[layout]()
    gc.collect()
    gc.enable()


settings.configure(ROOT_URLCONF=__name__, ALLOWED_HOSTS=["*"], SECRET_KEY="none")
urlpatterns = [
    path("", lambda request: HttpResponse(str(os.getpid()))),
    path("fill", lambda request: HttpResponse(fill_heap("invoice_dict"))),
]


def create_wrapped_app(get_application):
    return WorkerKillerMiddleware(get_application(), max_memory="8GiB")


if os.environ.get("APP_DIRECTORY"):
    app = create_wrapped_app(get_asgi_application if os.environ["ASGI"] else get_wsgi_application)
