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


def kernels(**wanted):
    """Each entry point of the variants that have these fields, with its variant."""
    return [
        pytest.param(
            f"cute_attn_{variant['name']}_{dtype}", variant, id=f"{variant['name']}_{dtype}"
        )
        for variant in BUILD["variants"]
        for dtype in variant["dtypes"]
        if wanted.items() <= variant.items()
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


@pytest.mark.parametrize(("kernel", "variant"), kernels(family="sm80"))
def test_sm80_instructions(listings, kernel, variant):
    assert len(listings[kernel]) == len(BUILD["sass"])
    mma = "HMMA.16816.F32.BF16 " if kernel.endswith("bf16") else "HMMA.16816.F32 "
    expected = [mma, "LDSM", "LDGSTS.E.BYPASS.LTC128B.128"]
    if variant["arithmetic"] == "bf16x3":
        expected = ["HMMA.16816.F32.BF16 ", "LDSM", "LDG.E.128"]
    if variant["arithmetic"] == "int8":
        expected.append("IMMA.16832.S8.S8")
    if variant["arithmetic"] == "fp64":
        expected = ["DMMA", "LDG.E.128"]
    for code in listings[kernel]:
        assert all(instruction in code for instruction in expected)


@pytest.mark.parametrize(("kernel", "variant"), kernels(family="sm90"))
def test_sm90_instructions(listings, kernel, variant):
    (code,) = listings[kernel]
    store = "UBLKCP.G.S" if variant["defers"] else "UTMASTG"  # dS is contiguous: it has no map.
    of_8_bits = {"int8": {"H", "I", "Q"}, "e4m3": {"Q"}}.get(variant["arithmetic"])
    assert set(re.findall(r"(\w)GMMA", code)) == (of_8_bits or {"H"})
    if variant["kernel"] == "sm90_backward_pair":  # Of its results, only dQ leaves by TMA.
        store = "UBLKRED"
        assert "MULTICAST" in code and "STAS.128" in code
    stores_from_registers = variant["decodes"] or variant["pass"] not in ("forward", "backward")
    assert "UTMALDG" in code and (store in code or stores_from_registers)
    roles = 2 + (variant["pass"] == "backward" and variant["threads"] == 512)
    assert code.count("USETMAXREG") == roles * (1 + variant["defers"]), "setmaxnreg was ignored"
    # The last wgmma of a batch signals gsb0. Serialised, every one is a batch.
    products = re.findall(r"GMMA\..*;", code)
    assert products and sum("gsb0" in line for line in products) <= len(products) / 2, "serialised"


def main_loops(code):
    """The innermost loops that hold a wgmma. The waits that ptxas moves to the end are no loops."""
    lines = [(int(at, 16), x) for at, x in re.findall(r"/\*([0-9a-f]{4,})\*/(.*);", code)]
    jumps = [(int(to[1], 16), at) for at, x in lines if (to := re.search(r"BRA.* (0x\w+)", x))]
    products = [at for at, x in lines if "GMMA" in x]
    end = max(at for at, x in lines if "EXIT" in x)
    loops = [(a, b) for a, b in jumps if b < end and any(a <= at <= b for at in products)]
    inner = [(a, b) for a, b in loops if sum(a <= c and d <= b for c, d in loops) == 1]
    return ["\n".join(x for at, x in lines if a <= at <= b) for a, b in inner]


@pytest.mark.parametrize(("kernel", "variant"), kernels(general=False))
def test_plain_variants_do_not_spill(listings, request, kernel, variant):
    codes = listings[kernel]
    # An epilogue that merges segments has two outputs to hold, once for each work tile.
    if variant["family"] == "sm90" and {"decodes", "only_invariant"} & {*variant["features"]}:
        assert request.getfixturevalue("stack_bytes")[kernel] <= 160
        codes = main_loops(*codes)
    assert codes
    for code in codes:
        assert not re.findall(r"\b(?:STL|LDL)\b", code)


@pytest.mark.parametrize(("kernel", "variant"), kernels(family="sm90"))
def test_no_buffer_is_released_under_a_load(listings, kernel, variant):
    """TMA could overwrite it. Loads of what other threads wrote may be in flight.

    Those are the plain loads that come straight after a wait, and the wide backward's ldmatrix.
    """
    (code,) = listings[kernel]
    watches_ldmatrix, follows_product = variant["kernel"] != "sm90_backward_wide", False
    awaited = None  # The scoreboard of the last load. Those before it return first.
    for instruction, high_word in re.findall(r"\*/ +(.*);.*\n +/\* (0x\w+)", code):
        control = int(high_word, 16) >> 41
        if "MEMBAR" in instruction or (awaited is not None and control >> 11 + awaited & 1):
            awaited = None
        if "GMMA" in instruction or "SYNCS.PHASECHK" in instruction:
            follows_product = "GMMA" in instruction
        is_load = re.search(r"\bLDS\S* R\d", instruction)
        if is_load and (follows_product or (watches_ldmatrix and "LDSM" in instruction)):
            awaited = control >> 5 & 7
        assert awaited is None or "SYNCS.ARRIVE" not in instruction


@pytest.fixture(scope="module")
def stack_bytes():
    """Of each kernel's code for Hopper, on which the budgets were set."""
    if 90 not in BUILD["sass"]:
        pytest.skip("this build has no code for sm90")
    images = [x for x in cuobjdump("-res-usage").split("arch = ") if x.startswith("sm_90")]
    found = re.findall(r"Function (\w+):\s+REG:\d+ STACK:(\d+)", "".join(images))
    return {kernel: int(size) for kernel, size in found}


@pytest.mark.parametrize(("kernel", "variant"), kernels(general=True))
def test_general_variants_spill_little(stack_bytes, kernel, variant):
    """They spill around the branches of rare options. Spilling an accumulator takes far more."""
    budget = 320 if variant["kernel"] == "sm90_unfused_forward" else 160
    assert stack_bytes[kernel] <= budget
