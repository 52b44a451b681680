"""The `warmup` option. Each function runs once in each worker, at the last of these moments that its server offers:

1. after the app's lifespan start-up, and before the server accepts (`_http/lifespan.py`);
2. with no lifespan, after the app has loaded and before the server accepts (`startup.py`);
3. if the middleware was built too late for either, on the lifecycle's thread once the server accepts.
"""

from collections.abc import Awaitable, Callable

from .._core.settings import Settings


def run_to_completion(result: Awaitable[object]) -> object:
    import asyncio

    return asyncio.run(asyncio.wait_for(result, None))


class Warmup:
    def __init__(self) -> None:
        self._called_functions: list[object] = []

    def get_pending(self, settings: Settings) -> list[Callable[[], object]]:
        return [function for function in settings.warmup if function not in self._called_functions]

    def run(self, settings: Settings, finish: Callable[[Awaitable[object]], object] = run_to_completion) -> None:
        """Call each pending warmup function, and pass any awaitable result to `finish`."""
        for function in self.get_pending(settings):
            self._called_functions.append(function)
            result = function()
            if isinstance(result, Awaitable):
                finish(result)
