"""Makes every process of a test server, its master included, read the test's cgroup files."""

import os
from pathlib import Path

from worker_killer._system import container

container.ROOT = Path(os.environ["APP_DIRECTORY"], "root")
