import os
import platform
import subprocess
import sys

import pytest

SCRIPT = """
import resource
from latentry.data.allocator import reusing_memory

def faults():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    for _ in range(100):
        bytearray(2**20)
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

before = faults()
with reusing_memory():
    during = faults()
print(before, during)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="a setting of glibc")
def test_a_dask_worker_does_not_fault_in_each_temporary_array():
    environment = os.environ | {"MALLOC_TRIM_THRESHOLD_": "65536"}
    printed = subprocess.check_output([sys.executable, "-c", SCRIPT], env=environment)
    before, during = map(int, printed.split())
    assert during < before / 10
