"""Leaks that no single container's length shows. The comment `# leak` marks the line that a trace should report."""

import asyncio
import atexit
import ctypes
import functools
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor

from . import pattern, text

state, local, stop_event = types.SimpleNamespace(log="", executor=None), threading.local(), threading.Event()
accounts = {}
TIMEOUT_ERROR = TimeoutError()
libc = ctypes.CDLL(None)
libc.strdup.restype = ctypes.c_void_p


class Client:
    def __init__(self, data=""):
        self.data, self.history = data, []

    def send(self):
        stop_event.wait()

    async def send_heartbeats(self):
        await asyncio.sleep(3600)

    @property
    @functools.cache  # noqa: B019
    def address(self):
        return "localhost"


@pattern(r"^threading\._active$", "mem0ai/mem0#4535")
def thread_for_each_client(number, request):
    threading.Thread(target=time.sleep, args=(0.05,)).start()  # This one exits after the request.
    threading.Thread(target=Client().send, daemon=True).start()  # leak


@pattern("cause:native", "")
def native_memory_for_each_thread(number, request):
    libc.strdup(text(number, 800_000).encode())
    threading.Thread(target=Client().send, daemon=True).start()  # leak


@pattern("cause:native", "", times=5)
def native_leak_beside_a_thread_pool(number, request):
    libc.strdup(text(number, 100_000).encode())
    if number < 55:
        threading.Thread(target=Client().send, daemon=True).start()


@pattern("cause:native", "", times=1000)
def strings_never_released(number, request):
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(text(number, 160)))


@pattern("atexit", "")
def exit_handler_for_each_client(number, request):
    atexit.register(Client(text(number)).send)  # leak


@pattern(r"waiting in Client\.send_heartbeats", "")
def task_for_each_client(number, request):
    asyncio.get_running_loop().create_task(Client(text(number)).send_heartbeats())  # leak


@pattern(r"traced\.Client\.send$", "")
def method_patched_again(number, request):
    original, data = Client.send, text(number)
    Client.send = lambda self: data and original(self)  # leak


@pattern(r"traced\.TIMEOUT_ERROR$", "")
def traceback_of_a_shared_exception(number, request):
    data = text(number)
    try:
        raise TIMEOUT_ERROR  # leak
    except TimeoutError:
        return len(data)


@pattern(r"traced\.state\.log$", "")
def concatenated_string(number, request):
    state.log += text(number, 400_000)  # leak


def start_blocked_executor():
    state.executor = ThreadPoolExecutor(1)
    state.executor.submit(stop_event.wait)


@pattern(r"traced\.state\.executor\._work_queue$", "", prepare=start_blocked_executor)
def backlog_of_an_executor(number, request):
    state.executor.submit(len, text(number))  # leak


@pattern(r"traced\.accounts$", "", prepare=lambda: accounts.update((key, Client()) for key in range(100)))
def history_inside_each_entry(number, request):
    accounts[number % 100].history.append(text(number))  # leak


def record_query(number):
    local.queries.append(text(number))


def start_four_threads():
    state.executors = [ThreadPoolExecutor(1, initializer=lambda: vars(local).update(queries=[])) for _ in range(4)]


@pattern(r"traced\.local\.queries$", "", prepare=start_four_threads)
def attribute_of_a_thread_local(number, request):
    state.executors[number % 4].submit(record_query, number).result()


@pattern(r"traced\.Client\.address$", "")
def cached_property_without_a_bound(number, request):
    return Client(text(number)).address  # leak
