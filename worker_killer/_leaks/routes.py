"""Names for routes: the framework's template where there is one, else the path segments that the app's source has."""

import functools
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from .._core.log import escape_text, is_first_occurrence, log_exceptions
from .._system import sources

# In the environ or scope. The first is there so that wrapping twice counts once.
COUNTED, ROUTE = "worker_killer.counted", "worker_killer.route"
UNMATCHED, OTHER = "(no route)", "(other routes)"
MAX_NAMES, MAX_DEPTH = 200, 6
MAX_SOURCE_BYTES = 4 * 1024 * 1024  # The search for path segments reads at most this much of the app's source.

Key = str | tuple[str, str]
"""A request's key before its route is named: a bare path, or a mount's path and a template."""

_SEGMENT = r"[^\W\d][\w.~-]{0,31}+"
_SEGMENT_IN_SOURCE = re.compile(rf"(?<=/){_SEGMENT}|(?<=['\"^]){_SEGMENT}(?=/)")
_PARAMETER = re.compile(r"<(?:[^<>]*:)?(\w+)>|\(\?P<(\w+)>(?:[^()]|\([^()]*\))*\)")
_PATTERN = re.compile(r"[][()\\*+?|]")  # regular expression syntax that remains after normalizing


@functools.lru_cache(maxsize=2 * MAX_NAMES)
def _normalize_template(template: str) -> str:
    return _PARAMETER.sub(lambda match: f"{{{match[1] or match[2]}}}", template).lstrip("^").rstrip("$")


def get_asgi_route(scope: Mapping[str, Any]) -> Key:
    if "router" not in scope:  # which Starlette and FastAPI add
        return scope.get(ROUTE) or scope.get("path") or ""
    # An included router's routes know their prefix only through FastAPI's context.
    route = scope.get("fastapi", {}).get("effective_route_context") or scope.get("route")
    template = getattr(route, "path_format", None) or getattr(scope.get("endpoint"), "__name__", UNMATCHED)
    if "app_root_path" not in scope:
        return "", template
    mount = scope["root_path"][len(scope["app_root_path"]) :]
    for value in scope.get("path_params", {}).values():
        mount = f"{mount}/".replace(f"/{value}/", "/0/")[:-1]
    return scope.get(ROUTE) or (mount, "/*" if hasattr(route, "routes") else template)


def get_wsgi_route(environ: Mapping[str, Any]) -> Key:
    if known := environ.get(ROUTE):
        return known  # type: ignore[no-any-return]
    request = environ.get("werkzeug.request")
    if hasattr(request, "url_rule"):  # Flask clears its request once the response has begun
        return "", getattr(request.url_rule, "rule", UNMATCHED)  # type: ignore[union-attr]
    return environ.get("PATH_INFO") or ""


def track_django_routes() -> None:
    """Patch Django's handler to record each request's route, since Django does not expose its request object."""
    handler = getattr(sys.modules.get("django.core.handlers.base"), "BaseHandler", None)
    if not handler or not hasattr(handler, "resolve_request") or not is_first_occurrence("Django's routes"):
        return
    resolve = handler.resolve_request

    def resolve_request(self: Any, request: Any) -> Any:
        match = None
        try:
            match = resolve(self, request)
            return match
        finally:
            with log_exceptions("naming a Django route"):
                scope = getattr(request, "scope", None)  # The app may use this attribute for something else.
                metadata = scope if isinstance(scope, dict) and COUNTED in scope else request.META
                metadata[ROUTE] = _get_django_route(match)

    handler.resolve_request = resolve_request


def _get_django_route(match: Any) -> Key:
    """Return the key for the ResolverMatch `match`. A custom resolver may leave its `route` as None."""
    if match is None:
        return "", UNMATCHED
    if match.route is None or _PATTERN.search(_normalize_template(match.route)):
        return "", match.view_name
    return "/", match.route


@functools.cache
def find_source_segments() -> frozenset[str]:
    """Return the words that are next to a slash in the app's source. Any other path segment may be a secret."""
    segments, remaining_bytes = {""}, MAX_SOURCE_BYTES
    for path in sources.list_imported_sources():
        with suppress(OSError), open(path, encoding="utf-8", errors="replace") as file:
            segments.update(_SEGMENT_IN_SOURCE.findall(source := file.read(remaining_bytes)))
            remaining_bytes -= len(source)
        if not remaining_bytes:
            break
    return frozenset(segments)


def _redact_path(path: str) -> str:
    """Return `path` without its query, and with `{id}` for each segment that is not in the app's source."""
    segments = path[:200].partition("?")[0].split("/")[1 : MAX_DEPTH + 1]
    return "".join(f"/{segment}" if segment in find_source_segments() else "/{id}" for segment in segments)


def _format_route(key: Key) -> str:
    if isinstance(key, str):
        return _redact_path(key) or "/"
    mount, template = key
    return (mount if mount == "/" else _redact_path(mount)) + _normalize_template(str(template))


class Names:
    """Maps request keys to route names. There are at most MAX_NAMES names, whatever paths clients request."""

    def __init__(self) -> None:
        self._cache: dict[Key, str] = {}
        self._names: set[str] = set()

    def __call__(self, key: Key) -> str:
        if not (name := self._cache.get(key)):
            if len(self._cache) >= 2 * MAX_NAMES:
                self._cache.clear()
            name = escape_text(_format_route(key), 100)
            if len(self._names) < MAX_NAMES:
                self._names.add(name)
            name = name if name in self._names else OTHER
            if len(key) < 200:
                self._cache[key] = name
        return name
