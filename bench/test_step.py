"""One whole CBLA training step on ResNet-50."""

import json
import subprocess
import sys

from advfast import bench

CASES = [bench.step()]


def test_step(contend, device, case, name):
    contend(case, name, rounds=3 if device == "cpu" else 30)


def test_memory(capsys, case, name):
    """In a fresh process, since buffers that are kept between steps count too."""
    command = [sys.executable, "-m", "advfast", "bench", "cbla", "--only", name, "--json"]
    command += ["--processes", "0"]
    (timing,) = json.loads(subprocess.check_output(command))["timings"]
    with capsys.disabled():
        print(f"\n{name}: a peak of {timing['peak_bytes'] / 1e9:.2f} GB above the imports")
