"""What the first import says when it cannot have a backend."""

import os
import subprocess
import sys

import pytest


def error_of_import(tmp_path, before="", **variables):
    variables = {**os.environ, "XDG_CACHE_HOME": str(tmp_path), **variables}
    # A build that came with the package is not found under another version.
    code = f"import torch; torch.__version__ += '+other'; {before}\nimport outrigger.torch"
    ended = subprocess.run(
        [sys.executable, "-c", code], env=variables, capture_output=True, text=True, timeout=120
    )
    assert ended.returncode == 1
    return ended.stderr[ended.stderr.rindex("ImportError") :]


def test_an_old_pytorch_is_refused(tmp_path):
    error = error_of_import(tmp_path, "torch.__version__ = '2.6.0+cpu'")
    assert error == "ImportError: outrigger needs PyTorch 2.8 or later, not 2.6.0+cpu\n"


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"CXX": "absent++"}, "there is no absent++; install g++ or set CXX"),
        ({"CXXFLAGS": "--no-such-flag"}, "--no-such-flag"),
        ({"XDG_CACHE_HOME": os.devnull}, "set XDG_CACHE_HOME"),
    ],
)
def test_a_build_that_cannot_be_made(tmp_path, variables, words):
    assert words in error_of_import(tmp_path, **variables)
    assert not list(tmp_path.rglob("backend-*"))
