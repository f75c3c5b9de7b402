import os
import platform
import subprocess
import sys

import pytest

SCRIPT = """
import resource
from latentry.data.allocator import raise_thresholds, reusing_memory

def faults():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    for _ in range(50):
        [bytearray(2**21) for _ in range(8)]
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

before = faults()
raise_thresholds()
with reusing_memory():
    print(before, faults())
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="a setting of glibc")
@pytest.mark.parametrize("setting", [{}, {"MALLOC_TRIM_THRESHOLD_": "65536"}], ids=["new", "dask"])
def test_temporary_arrays_are_not_faulted_in_each_time(setting):
    printed = subprocess.check_output([sys.executable, "-c", SCRIPT], env=os.environ | setting)
    before, after = map(int, printed.split())
    assert after < before / 10
