"""Show versions, cards and the compiled variants."""

import argparse
import platform
import subprocess

import torch

from cute_attn import __version__, library
from cute_attn.cli.console import show, table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """This command has none."""


def _driver() -> str:
    command = ["nvidia-smi", "--id=0", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return "none"


def environment() -> dict[str, str]:
    build = library.build_info()
    targets = [f"sm{target}" for target in build["sass"]] + ["PTX"] * bool(build["ptx"])
    cards = [torch.cuda.get_device_properties(i) for i in range(torch.cuda.device_count())]
    described = [
        f"{card.name} (sm{card.major}{card.minor}, {card.multi_processor_count} SMs, "
        f"{card.total_memory >> 30} GiB)"
        for card in cards
    ]
    return {
        "cute_attn": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "cudnn": str(torch.backends.cudnn.version() or "none"),
        "built with": f"CUDA {build['cuda']}, CUTLASS {build['cutlass']}",
        "built for": ", ".join(targets),
        "driver": _driver(),
        "cards": "; ".join(described) or "none",
    }


def run(options: argparse.Namespace) -> int:
    for name, value in (environment() | {"library": str(library.PATH)}).items():
        show(f"{name:11} {value}")
    variants = table("variant", "dtypes", "head dims", "queries x keys", "threads", "shared KiB")
    for variant in library.build_info()["variants"]:
        variants.add_row(
            variant["name"],
            ", ".join(variant["dtypes"]),
            "any"
            if variant["kernel"] in ("sm80_mask_gradient", "sm80_tangent")
            else f"{variant['dim']}/{variant['dim_v']}",
            f"{variant['queries']} x {variant['keys']}",
            str(variant["threads"]),
            f"{variant['shared_bytes'] / 1024:.0f}",
        )
    show(variants)
    return 0
