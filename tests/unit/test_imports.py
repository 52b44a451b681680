"""Loading the library in a program that makes every import lazy."""

import subprocess
import sys

from .helpers import ROOT


def test_library_imports_eagerly_and_restores_lazy_imports():
    code = "import sys, worker_killer; worker_killer.hold; import colorsys\n"
    code += "print('psutil' in sys.modules, 'colorsys' in sys.modules)"
    output = subprocess.check_output([sys.executable, "-X", "lazy_imports=all", "-c", code], cwd=ROOT, text=True)
    assert output.split() == ["True", "False"]
