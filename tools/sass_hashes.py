"""Prints a hash of each kernel's machine code, so that `diff` shows which kernels a change touched.

The first hash covers every instruction. The second leaves out constants, so it stays the same
where a change only moved a field of a kernel's parameters.
"""

import argparse
import hashlib
import re
import subprocess
from collections.abc import Iterator


def kernels(binary: str) -> Iterator[tuple[str, str, list[str]]]:
    """The name, the architecture and the instructions of each kernel."""
    listing = subprocess.check_output(["cuobjdump", "-sass", binary], text=True)
    for image in listing.split("code for ")[1:]:
        for function in image.split("Function : ")[1:]:
            instructions = re.findall(r"/\*[0-9a-f]{4,}\*/ +(.*?) *;", function)
            yield function.split(maxsplit=1)[0], image.split(maxsplit=1)[0], instructions


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binaries", nargs="+", help="libcute_attn.so, or fatbins of a build")
    for binary in parser.parse_args().binaries:
        for name, architecture, instructions in sorted(kernels(binary)):
            code = "\n".join(instructions)
            without_constants = re.sub(r"-?0x[0-9a-f]+", "#", code)
            print(name, architecture, len(instructions), digest(code), digest(without_constants))


if __name__ == "__main__":
    main()
