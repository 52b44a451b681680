"""The route report, on generated windows and on requests that leave real garbage."""

import gc
import itertools
import pickle
import random
import sys
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from worker_killer._core.counter import counter
from worker_killer._core.events import Sample
from worker_killer._core.units import MIB
from worker_killer._http import wsgi
from worker_killer._leaks import recorder, regression, report, routes
from worker_killer._leaks.report import build_report
from worker_killer._leaks.window_store import Run, Window


@pytest.fixture(autouse=True)
def disable_gil_yield(monkeypatch):
    monkeypatch.setattr(regression, "_yield_gil", lambda step, every=0: None)


def simulate_request(route, retained):
    """Holds many objects while it runs, so that collections catch it, and leaves a cycle behind."""
    cycle = [[] for _ in range({"/a": 30, "/b": 150, "/c": 60}[route])]
    cycle += [cycle, bytes({"/a": 2000, "/b": 30_000, "/c": 600}[route])]
    held = [[] for _ in range(gc.get_threshold()[0] // 2)]
    if route == "/c" and retained is not None:
        retained.append(b"x" * 12_000)
    del held


def poll_suspects(monkeypatch, order, retained):
    """Return the suspect routes at four points of a recording, whose windows are as short as in light traffic."""
    monkeypatch.setattr(recorder.Budget, "has_remaining", True)
    monkeypatch.setattr(recorder, "WINDOW_REQUESTS", (1, 5))
    # Earlier tests leave free memory in this process, which a leak would reuse with no change in RSS.
    monkeypatch.setattr(recorder.memory, "read_rss", lambda pid: recorder.heap.get_used_bytes())
    lines, rng = [], random.Random(1)
    leak_recorder = recorder.Recorder(0, lambda run: lines.append(pickle.dumps(run)))
    paths = itertools.cycle("abc") if order == "fixed" else iter(lambda: rng.choice("abc"), None)
    request_count = gc.get_threshold()[0] * 24 // 7
    leak_recorder.tick(Sample(0, 0, 8 * MIB))
    for number, path in zip(range(1, request_count + 1), paths, strict=False):
        leak_recorder.begin(number, tuple, ("", f"/{path}"))
        simulate_request(f"/{path}", retained)
        leak_recorder.end(number)
        if number % 20 == 0:
            leak_recorder.flush(Sample(number, 0, 0))
    runs = [pickle.loads(line) for line in lines]
    return [get_suspect_routes(reversed(runs[: len(runs) // divisor])) for divisor in (12, 4, 2, 1)]


def generate_runs(get_retained_bytes, window_count=400, route_count=8, seed=0, noise=3000):
    """Return runs, newest first, in which a request retains `get_retained_bytes(route, request_count)`.

    Each window has Gaussian `noise`, and one in 200 has an unrelated allocation.
    """
    rng, request_count, runs = random.Random(seed), 0, []
    for _ in range(window_count // 20):
        windows = []
        for _ in range(20):
            called = [f"/{rng.randrange(route_count)}" for _ in range(rng.randint(8, 56))]
            request_count += len(called)
            change = int(sum(get_retained_bytes(route, request_count) for route in called) + rng.gauss(0, noise))
            change += 3_000_000 * (rng.random() < 0.005)
            windows.append(Window(0.01, change, change, {route: called.count(route) for route in called}, {}))
        runs.append(Run(request_count, True, windows))
    return runs[::-1]


def generate_steady_runs(bytes_by_route, **options):
    return generate_runs(lambda route, request_count: bytes_by_route.get(route, 0), **options)


def replace_windows(runs, replace_window):
    for run in runs:
        run.windows = [replace_window(window) for window in run.windows]
    return runs


def count_requests(runs, route):
    return sum(window.finished.get(route, 0) for run in runs for window in run.windows)


def get_suspect_routes(runs):
    return [suspect.route for suspect in build_report(runs).suspects]


@pytest.mark.parametrize("order", ["random", "fixed"])
def test_garbage_is_never_reported_as_a_leak(monkeypatch, order):
    assert poll_suspects(monkeypatch, order, None) == [[], [], [], []]


def test_route_that_leaves_garbage_is_not_reported_for_a_leak_in_another_route(monkeypatch):
    assert all(suspects in ([], ["/c"]) for suspects in poll_suspects(monkeypatch, "random", []))


def test_recording_starts_only_after_more_growth_than_a_warmup():
    leak_recorder = recorder.Recorder(100 * MIB, lambda run: None)
    assert [leak_recorder.tick(Sample(size, size, size * MIB)) for size in (101, 103, 104)] == [False, False, True]


def test_garbage_that_no_collection_has_examined_is_not_reported():
    runs = generate_steady_runs({"/3": 20_000})
    assert get_suspect_routes(runs) == ["/3"]
    runs[0].uncollected = {"/3": count_requests(runs, "/3")}
    assert get_suspect_routes(runs) == []


def add_garbage(runs, route, size):
    """Make each request of `route` leave `size` bytes of garbage, which every fifth window frees."""
    pending_bytes = 0
    for run in reversed(runs):
        for index, window in enumerate(run.windows):
            added, freed = size * window.finished.get(route, 0), pending_bytes * (index % 5 == 4)
            pending_bytes += added - freed
            run.windows[index] = window._replace(heap=window.heap + added - freed, freed=freed // 1000)
    return runs


def test_leak_that_exceeds_all_garbage_is_reported_and_the_source_of_the_garbage_is_not():
    (suspect,) = build_report(add_garbage(generate_steady_runs({"/1": 100_000}), "/2", 60_000)).suspects
    assert (suspect.route, suspect.bytes_per_request) == ("/1", pytest.approx(100_000, rel=0.05))


def test_garbage_of_a_leaking_route_is_excluded_from_its_size():
    (suspect,) = build_report(add_garbage(generate_steady_runs({"/1": 100_000}), "/1", 60_000)).suspects
    assert suspect.bytes_per_request == pytest.approx(100_000, rel=0.1)


@pytest.mark.parametrize(("uncollected_fraction", "expected"), [(0.7, ["/1", "/2"]), (0.82, []), (1, ["/2"])])
def test_small_leak_is_not_named_ahead_of_a_larger_one_that_is_nearly_significant(uncollected_fraction, expected):
    runs = generate_steady_runs({"/1": 100_000, "/2": 50_000})
    for route, fraction in {"/1": uncollected_fraction, "/2": 0.78}.items():
        runs[0].uncollected[route] = int(fraction * count_requests(runs, route))
    assert get_suspect_routes(runs) == expected


def test_leak_in_one_call_of_ten_is_reported_with_its_mean_size():
    rng = random.Random(1)
    runs = generate_runs(lambda route, request_count: 200_000 * (route == "/2" and rng.random() < 0.1), 1200)
    (suspect,) = build_report(runs).suspects
    assert (suspect.route, suspect.bytes_per_request) == ("/2", pytest.approx(20_000, rel=0.25))


def test_imports_before_the_first_request_are_not_growth_without_requests():
    importing = Run(1, True, [Window(1.0, 2_000_000, 2_000_000, {}, {})] * 12)
    assert build_report([importing]).conclusion == report.IDLE_GROWTH
    assert build_report([*generate_steady_runs({}, window_count=100), importing]).conclusion != report.IDLE_GROWTH


def test_idle_worker_has_a_report():
    assert build_report([Run(0, True, [Window(1.0, 0, 0, {}, {})] * 50)]).conclusion == report.NO_GROWTH


def test_no_route_is_reported_while_rss_is_constant():
    result = build_report(replace_windows(generate_steady_runs({"/1": 20_000}), lambda window: window._replace(rss=0)))
    assert (result.suspects, result.conclusion, result.growth) == ([], report.NO_GROWTH, 0)


def test_suspects_retain_no_more_than_the_rss_growth():
    runs = generate_steady_runs({"/1": 20_000, "/2": 20_000})
    result = build_report(replace_windows(runs, lambda window: window._replace(rss=window.heap // 2)))
    assert len(result.suspects) == 2
    assert sum(suspect.retained_bytes for suspect in result.suspects) <= result.growth
    assert sum(suspect.share for suspect in result.suspects) <= 1


def test_growth_outside_the_heap_is_reported_at_its_rss_size_and_with_no_route():
    runs = replace_windows(generate_steady_runs({"/1": 5000}), lambda window: window._replace(rss=MIB))
    result = build_report(runs)
    assert (result.suspects, result.conclusion, result.growth) == ([], report.OUTSIDE_HEAP, 400 * MIB)


@pytest.mark.parametrize(("filled_at", "noise"), [(0.3, 150_000), (0.7, 150_000), (0.85, 3000), (0.85, 50_000)])
def test_full_cache_is_not_reported(filled_at, noise):
    def get_retained_bytes(route, request_count):
        return 40_000 * (route == "/1" and request_count < filled_at * 400 * 32)

    for seed in range(10):
        assert get_suspect_routes(generate_runs(get_retained_bytes, seed=seed, noise=noise)) == []


@pytest.mark.parametrize("seed", range(2))
def test_leak_beside_a_full_cache_is_reported(seed):
    runs = generate_runs(
        lambda route, request_count: {"/1": 20_000 * (request_count < 8000), "/2": 10_000}.get(route, 0), seed=seed
    )
    (suspect,) = build_report(runs).suspects
    assert (suspect.route, suspect.bytes_per_request) == ("/2", pytest.approx(10_000, rel=0.25))


def test_leak_in_shared_code_reports_no_route():
    result = build_report(generate_runs(lambda route, request_count: 20_480))
    assert result.suspects == []
    assert result.conclusion.startswith("every route keeps memory, 20.")


def test_full_cache_in_shared_code_is_not_reported():
    runs = generate_runs(lambda route, request_count: 20_000 * (request_count < 11_000))
    assert build_report(runs).conclusion == report.UNCLEAR


def test_leak_is_not_attributed_to_every_route_if_half_of_the_requests_retain_nothing():
    def merge_clean_routes(window):
        counts = {route: count for route, count in window.finished.items() if route < "/5"}
        return window._replace(finished={**counts, "/health": sum(window.finished.values()) - sum(counts.values())})

    leaks = {f"/{index}": 200_000 for index in range(5)}
    result = build_report(replace_windows(generate_steady_runs(leaks, route_count=10), merge_clean_routes))
    assert not result.conclusion.startswith("every route")
    assert {suspect.route: suspect.bytes_per_request for suspect in result.suspects} == pytest.approx(leaks, rel=0.05)


def test_leaking_route_is_found_among_more_routes_than_are_fitted():
    assert get_suspect_routes(generate_steady_runs({"/77": 50_000}, window_count=1000, route_count=150)) == ["/77"]


@pytest.mark.parametrize(
    ("pattern", "name"),
    [(r"^((?:[\w\-]+/)*)$", "pages:serve"), (None, "pages:serve"), (r"^year/(?P<year>[0-9]{4})/$", "/year/{year}/")],
)
def test_django_route_that_is_not_a_template_falls_back_to_the_view_name(monkeypatch, pattern, name):
    match = SimpleNamespace(route=pattern, view_name="pages:serve")
    request = SimpleNamespace(META={})
    assert patch_django_handler(monkeypatch, match).resolve_request(request) is match
    assert routes.Names()(routes.get_wsgi_route(request.META)) == name


def patch_django_handler(monkeypatch, match):
    """Return a handler whose resolver returns `match`, with the route tracking installed."""

    class BaseHandler:
        def resolve_request(self, request):
            return match

    monkeypatch.setitem(sys.modules, "django.core.handlers.base", SimpleNamespace(BaseHandler=BaseHandler))
    monkeypatch.setattr(routes, "is_first_occurrence", lambda key: True)
    routes.track_django_routes()
    return BaseHandler()


def test_exception_in_django_route_tracking_does_not_reach_the_request(monkeypatch):
    match = ("view", (), {})  # Django only unpacks it.
    assert patch_django_handler(monkeypatch, match).resolve_request(SimpleNamespace(META={})) is match


class BrokenRequest:
    @property
    def url_rule(self):
        raise RuntimeError("outside of a request context")


@pytest.mark.parametrize("environ", [{"werkzeug.request": BrokenRequest()}, {"PATH_INFO": ["unhashable"]}])
def test_exception_in_finding_the_route_does_not_reach_the_request(monkeypatch, environ):
    def app(environ, start_response):
        start_response("200 OK", [])
        return [b"ok"]

    monkeypatch.setitem(sys.modules, "flask", sys.modules.get("flask", SimpleNamespace()))
    monkeypatch.setattr(counter, "recorder", recorder.Recorder(0, lambda run: None))
    statuses = []
    assert wsgi.call_instrumented(app, environ, lambda status, headers: statuses.append(status)) == [b"ok"]
    assert statuses == ["200 OK"]


APP_SOURCE = """
SECRET = "hunterhunter"
ROUTES = ["/api/v2/users/%d/photos", r"^reset/(.*)", f"/tenant/{tenant}"]
"""


@pytest.mark.parametrize(
    ("key", "name"),
    [
        ("/api/v2/users/42/photos", "/api/v2/users/{id}/photos"),
        ("/reset/qwertyuiopasdfgh", "/reset/{id}"),
        ("/reset/hunterhunter/", "/reset/{id}/"),
        ("/users/alice", "/users/{id}"),
        ("/reset/9f8b2c1d4e5f/a@example.com?token=1", "/reset/{id}/{id}"),
        ("/api/\x1b[31m\n", "/api/{id}"),
        (("", "/users/<int(min=1):id>/<name>"), "/users/{id}/{name}"),
        (("/", r"^year/(?P<year>[0-9]{4})/$"), "/year/{year}/"),
        (("/tenant/acme", "/items/{id}"), "/tenant/{id}/items/{id}"),
        (("", "job\nname"), r"job\nname"),
    ],
)
def test_route_name_has_only_templates_and_segments_from_the_app_source(monkeypatch, tmp_path, key, name):
    (path := tmp_path / "app.py").write_text(APP_SOURCE)
    monkeypatch.setattr(routes.sources, "list_imported_sources", lambda: [path])
    monkeypatch.setattr(routes, "find_source_segments", routes.find_source_segments.__wrapped__)
    assert routes.Names()(key) == name


@given(st.text(max_size=300))
@settings(deadline=None)  # The first example reads the source files.
def test_any_path_gets_a_short_printable_name(path):
    name = routes.Names()("/" + path)
    assert name.isprintable() and len(name) <= 100 and "?" not in name
