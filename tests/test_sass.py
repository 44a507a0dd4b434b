"""The machine code in the built library."""

import os
import re
import shutil
import subprocess
import sysconfig
from collections import defaultdict
from pathlib import Path

import pytest

from cute_attn import library

BUILD = library.build_info()
THREADS = {f"cute_attn_{variant['name']}": variant["threads"] for variant in BUILD["variants"]}
KERNELS = [
    f"cute_attn_{variant['name']}_{dtype}"
    for variant in BUILD["variants"]
    for dtype in (["fp32"] if variant["fp32"] else ["fp16", "bf16"])
]


def cuobjdump(*arguments):
    packaged = Path(sysconfig.get_path("purelib"), "nvidia").glob("*/bin")
    path = os.pathsep.join([*map(str, packaged), os.environ["PATH"]])
    program = shutil.which("cuobjdump", path=path)
    assert program, "cuobjdump is missing: pip install '.[test]'"
    command = [program, *arguments, library.PATH]
    environment = os.environ | {"PATH": path}
    return subprocess.run(
        command, capture_output=True, text=True, check=True, env=environment
    ).stdout


@pytest.fixture(scope="module")
def listings():
    """Each kernel's SASS, once per architecture."""
    found = defaultdict(list)
    for function in cuobjdump("-sass").split("Function : ")[1:]:
        name, _, code = function.partition("\n")
        found[name.strip()].append(code)
    return found


def of_family(family):
    return [kernel for kernel in KERNELS if kernel.startswith(f"cute_attn_{family}")]


@pytest.mark.parametrize("kernel", of_family("sm80"))
def test_sm80_instructions(listings, kernel):
    assert len(listings[kernel]) == len(BUILD["sass"])
    mma = "HMMA.16816.F32.BF16 " if kernel.endswith("bf16") else "HMMA.16816.F32 "
    expected = [mma, "LDSM", "LDGSTS.E.BYPASS.LTC128B.128"]
    if "fp64" in kernel:
        expected = ["DMMA", "LDG.E.128"]
    for code in listings[kernel]:
        assert all(instruction in code for instruction in expected)


@pytest.mark.parametrize("kernel", of_family("sm90"))
def test_sm90_instructions(listings, kernel):
    (code,) = listings[kernel]
    store = "UBLKCP.G.S" if "deferred" in kernel else "UTMASTG"  # dS is contiguous: it has no map.
    assert "UTMALDG" in code and (store in code or "decode" in kernel)
    roles = 2 + ("backward" in kernel and THREADS[kernel.rpartition("_")[0]] == 512)
    assert code.count("USETMAXREG") == roles * (1 + ("deferred" in kernel)), (
        "setmaxnreg was ignored"
    )
    # The last wgmma of a batch signals gsb0. Serialised, every one is a batch.
    products = re.findall(r"HGMMA\..*;", code)
    assert products and sum("gsb0" in line for line in products) <= len(products) / 2, "serialised"


@pytest.mark.parametrize("kernel", [kernel for kernel in KERNELS if "general" not in kernel])
def test_plain_variants_do_not_spill(listings, kernel):
    assert listings[kernel]
    for code in listings[kernel]:
        assert not re.findall(r"\b(?:STL|LDL)\b", code)
