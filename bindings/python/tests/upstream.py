"""Runs PyTorch's own `distributed_test`, from the installed package, on Gloo and on Outrigger.

    python upstream.py [-k PATTERN] [--outrigger PATH]

Every test that passes on Gloo must pass here. With the path of the `outrigger` command, they also
run with every call offloaded.
"""

import argparse
import importlib.util
import json
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import types
import unittest
from pathlib import Path

SUITE = "torch.testing._internal.distributed.distributed_test"
RANKS = 3

#: It wants the message of Gloo's own algorithm, in which every rank waits for rank 0.
GLOOS_OWN = {"test_monitored_barrier_gloo"}


def load_suite(backend):
    """Many tests are only for backends that they name, so ours takes the place of Gloo's name."""
    from torch.testing._internal.common_distributed import DistTestCases

    import outrigger.torch  # noqa: F401

    for backends in DistTestCases.backend_feature.values():
        backends.add(backend)
    path = importlib.util.find_spec(SUITE).origin
    # The one exception guards the checks of Gloo's own settings.
    source = re.sub(r'(?<!"backend_name"\) == )"gloo"', f'"{backend}"', Path(path).read_text())
    source = source.replace("Backend.GLOO", f"Backend.{backend.upper()}")
    module = sys.modules[SUITE] = types.ModuleType(SUITE)
    exec(compile(source, path, "exec"), vars(module))
    return module


def run_suite(backend, pattern, report):
    """Writes each test's failure to `report`, or None if it has passed, or "skipped"."""
    suite = load_suite(backend)

    class Tests(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
        def setUp(self):
            super().setUp()
            # Forked, so that PyTorch is imported only once.
            self._start_processes(multiprocessing.get_context("fork").Process)

    outcomes = {}
    for name in filter(re.compile(pattern).search, unittest.TestLoader().getTestCaseNames(Tests)):
        result = unittest.TestResult()
        Tests(name).run(result)
        failures = [text for _, text in result.errors + result.failures]
        outcomes[name] = "skipped" if result.skipped else "\n".join(failures) or None
    Path(report).write_text(json.dumps(outcomes))


def outcomes_of(backend, pattern, launcher=()):
    with tempfile.TemporaryDirectory() as directory:
        variables = {"BACKEND": backend, "WORLD_SIZE": str(RANKS), "TEMP_DIR": directory}
        variables |= {"GLOO_SOCKET_IFNAME": "lo", "OUTRIGGER_ADDR": "127.0.0.1"}
        report = Path(directory, "report")
        command = [*launcher, "env", *(f"{name}={value}" for name, value in variables.items())]
        command += [sys.executable, __file__, "-k", pattern, "--report", report]
        ended = subprocess.run(command, capture_output=True, text=True)
        if ended.returncode != 0:
            sys.exit(ended.stderr[-5000:])
        return json.loads(report.read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "-k", dest="pattern", default="", help="a regular expression for test names"
    )
    parser.add_argument("--outrigger", help="the command that starts a daemon")
    parser.add_argument("--report", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.report:
        return run_suite(os.environ["BACKEND"], options.pattern, options.report)

    passed = [name for name, failure in outcomes_of("gloo", options.pattern).items() if not failure]
    wanted = [name for name in passed if name not in GLOOS_OWN]
    print(f"Gloo passes {len(passed)}. Left out: {sorted(GLOOS_OWN.intersection(passed))}")
    launchers = {"on the hosts": []}
    if options.outrigger:
        launchers["offloaded"] = [options.outrigger, "run", "-n", "1", "--dpu", "--", "env"]
        launchers["offloaded"] += ["OUTRIGGER_OFFLOAD_THRESHOLD=0"]
    has_failed = not wanted
    for place, launcher in launchers.items():
        outcomes = outcomes_of("outrigger", f"^({'|'.join(wanted)})$", launcher)
        failures = {name: outcomes[name] for name in wanted if outcomes[name]}
        for name, failure in failures.items():
            print(f"FAILED {name}\n{failure[-2000:]}")
        print(f"{place}: {len(wanted) - len(failures)} passed, {len(failures)} failed")
        has_failed |= bool(failures)
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
