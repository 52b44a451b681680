"""Print a diagnosis of objects that record calls to their code and have secrets in keys, values and names."""

import collections
import ctypes
import dataclasses
import gc
import json
import sys
import weakref

from worker_killer._leaks.diagnosis.analysis import diagnose_process
from worker_killer._leaks.diagnosis.baseline import Baseline
from worker_killer._leaks.diagnosis.throttle import Throttle

SECRET, calls, is_recording = "".join(["hunter", "2"]), [], False
HOOKS = "getattribute sizeof len iter reversed getitem contains repr str hash eq bool call instancecheck del".split()  # noqa: SIM905


def make_recording_class(*bases, metaclass=type):
    def make_hook(name):
        def method(self, *args):
            if is_recording:
                calls.append(name)
            inherited = getattr(bases[0], name, None)
            return inherited(self, *args) if inherited else True

        return method

    members = {f"__{name}__": make_hook(f"__{name}__") for name in HOOKS}
    members |= {name: make_hook(name) for name in ("keys", "values", "items", "get")}
    if bases != (type,):
        members |= {name: property(make_hook(name)) for name in ("__class__", "__dict__")}
    return metaclass(f"Of{SECRET}", bases, members)


Meta = make_recording_class(type)
Thing, Mapping, Sequence, Text, Queue, Bag = (
    make_recording_class(base, metaclass=Meta) for base in (object, dict, list, str, collections.deque, set)
)


class Plain:
    pass


def make_payload(number):
    thing = Thing()
    object.__setattr__(thing, SECRET, Text(SECRET * 100))
    return Sequence([thing, Queue([f"{SECRET}{number}" * 500]), Bag([number]), weakref.proxy(thing)])


def in_containers():
    retained.append(Mapping((f"{SECRET}{number}", make_payload(number)) for number in range(2000)))


def in_attributes():
    named_by_data = dataclasses.make_dataclass(f"Of{SECRET}", [SECRET], eq=False)
    setattr(owner, SECRET, Thing())
    object.__setattr__(getattr(owner, SECRET), SECRET, named_by_data({SECRET: [make_payload(n) for n in range(2000)]}))


def in_a_global():
    globals()[SECRET] = [make_payload(number) for number in range(2000)]


def in_an_apps_state():
    app.state.answers = [make_payload(number) for number in range(2000)]


def in_a_state_by_key():
    setattr(app.state, "".join(["in_", "garbage"]), [make_payload(number) for number in range(2000)])


class Tenants:
    def __init__(self):
        self._by_name = {}

    def __getattr__(self, name):
        return getattr(self._by_name, name)


def in_a_proxy_by_key():
    tenants._by_name["".join(["app", "end"])] = found = []
    for number in range(2000):
        found.append(make_payload(number))


def in_garbage():
    gc.disable()
    for number in range(2000):
        cycle = make_payload(number)
        list.append(cycle, cycle)


def in_c():
    for number in range(130_000):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(slice(number + 1000, number + 2000)))


def in_lazy_objects():
    from django.utils.functional import SimpleLazyObject
    from werkzeug.local import LocalProxy

    for number in range(2000):
        lazy = SimpleLazyObject if number % 2 else LocalProxy
        retained.append(lazy(lambda text=SECRET * 1000 + str(number): calls.append("lazy")))


retained, owner, tenants = [], Plain(), Tenants()
sys.modules["lazy"] = Thing()
if sys.argv[1] == "in_lazy_objects":
    __import__("django.utils.functional")
    __import__("werkzeug.local")
if "state" in sys.argv[1]:
    app = __import__("starlette.applications").applications.Starlette()
baseline = Baseline()
globals()[sys.argv[1]]()
is_recording = True
diagnosis, _ = diagnose_process(baseline, Throttle(100, is_serving=False))
is_recording = False
print(json.dumps({"calls": calls, **dataclasses.asdict(diagnosis), "text": str(diagnosis)}))
