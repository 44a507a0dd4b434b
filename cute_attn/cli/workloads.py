"""The problems that the commands run: the rows of workloads.csv, or a shape of the user's."""

import argparse
import csv
import random
import re
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cute_attn.cli import masks
from cute_attn.cli.console import CommandError

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
PAGE_SIZE = 16
# The least number of matrix products in each timed pass. "tangent" is the output and its tangent,
# and "second" a forward, a backward and a double backward.
PRODUCTS = {"forward": 2, "backward": 5, "tangent": 6, "second": 2 + 5 + 12}
_MIXED_LENGTHS = [700, 4096, 64, 3000, 512, 8192, 160, 1500, 4000, 128, 900, 6144, 300, 2048, 1024]


@dataclass(frozen=True)
class Inputs:
    query: Tensor
    key: Tensor
    value: Tensor
    grad_out: Tensor
    options: dict[str, Any]  # The keywords of torch's function, and some of `sdpa`'s.
    direction: tuple[Tensor, ...] = ()  # Of Q, K and V, if their derivatives are asked for.

    @property
    def leaves(self) -> list[Tensor]:
        return [self.query, self.key, self.value]

    def for_inference(self) -> "Inputs":
        query, key, value = (x.detach() for x in self.leaves)
        return replace(self, query=query, key=key, value=value)


@dataclass(frozen=True)
class Workload:
    name: str
    group: str
    batch: int
    heads: int
    kv_heads: int
    seq_q: int
    seq_k: int
    dim: int
    dim_v: int
    dtype: str = "bf16"
    causal: bool = False
    mask: str = ""
    dropout: float = 0.0
    deterministic: bool = False
    backward: bool = True
    # It is "paged"; "sparse", for a SparseMask that is made in advance; packed sequences, of
    # "equal" or "mixed" lengths; or an engine's "step", followed by terms such as 8x1:500..4000 for
    # 8 sequences of 1 query, with keys in that range. "8bit" asks for that precision, and before a
    # step for FP8 queries. "derivatives" adds the passes of forward mode and of the second order.
    layout: str = ""
    rows_first: bool = False  # The tensors are views of (batch, rows, heads, dim), as in a model.
    transform: str = ""  # It is "softcap" or "alibi".

    @property
    def hides_scores(self) -> bool:
        return self.mask not in ("", "bias")

    @property
    def has_bias(self) -> bool:
        return self.mask.endswith("bias")

    @property
    def allows_8bit(self) -> bool:
        return self.layout.startswith("8bit") or (self.dtype == "fp8" and not self.step_lengths)

    @property
    def passes(self) -> tuple[str, ...]:
        return tuple(PRODUCTS)[: 4 if self.layout == "derivatives" else 1 + self.backward]

    @property
    def torch_dtype(self) -> torch.dtype:
        return torch.float8_e4m3fn if self.dtype == "fp8" else DTYPES[self.dtype]

    @property
    def mask_sizes(self) -> masks.Sizes:
        return masks.Sizes(self.batch, self.heads, self.seq_k)

    @property
    def packed_lengths(self) -> list[int]:
        return {"equal": [self.seq_q] * self.batch, "mixed": _MIXED_LENGTHS}.get(self.layout, [])

    @property
    def step_lengths(self) -> list[tuple[int, int]]:
        """Each sequence's queries and keys, in mixed order."""
        lengths = []
        for term in re.finditer(r"(\d+)x(\d+):(\d+)(?:\.\.(\d+))?", self.layout):
            count, queries, least, most = map(int, term.groups(term[3]))
            spread = torch.linspace(least, most, count, dtype=torch.float64).round()
            lengths += [(queries, int(keys)) for keys in spread]
        random.Random(0).shuffle(lengths)
        return lengths

    def __str__(self) -> str:
        def pair(first: int, second: int) -> str:
            return str(first) if first == second else f"{first}/{second}"

        return (
            f"B {self.batch}, H {pair(self.heads, self.kv_heads)}, "
            f"S {pair(self.seq_q, self.seq_k)}, D {pair(self.dim, self.dim_v)}, {self.dtype}"
            + (", causal" if self.causal else "")
            + (f", mask: {self.mask}" if self.mask else "")
            + (f", dropout {self.dropout}" if self.dropout else "")
            + (f", {self.transform}" if self.transform else "")
            + (", deterministic" if self.deterministic else "")
            + (", rows first" if self.rows_first else "")
            + (f", layout: {self.layout}" if self.layout else "")
        )

    def inputs(self, device: str) -> Inputs:
        generator = torch.Generator(device).manual_seed(0)

        def drawn(*sizes: int) -> Tensor:
            dtype = DTYPES.get(self.dtype, torch.float32)
            values = torch.randn(sizes, dtype=dtype, device=device, generator=generator)
            return values.to(self.torch_dtype)

        def normal(heads: int, rows: int, dim: int) -> Tensor:
            if self.packed_lengths:  # (1, heads, tokens, dim), as a view of (tokens, heads, dim).
                return drawn(1, sum(self.packed_lengths), heads, dim).transpose(1, 2)
            if self.rows_first:
                return drawn(self.batch, rows, heads, dim).transpose(1, 2)
            return drawn(self.batch, heads, rows, dim)

        options: dict[str, Any] = {"is_causal": self.causal}
        if self.heads != self.kv_heads:
            options["enable_gqa"] = True
        if self.hides_scores:
            dtype = DTYPES[self.dtype]
            options["attn_mask"] = masks.dense(self.mask, self.mask_sizes, device, dtype)
        if self.has_bias:  # By itself it is passed as the mask, which torch takes too.
            bias = drawn(1, self.heads, self.seq_q, self.seq_k).requires_grad_()
            options["bias" if self.hides_scores else "attn_mask"] = bias
        if self.dropout:
            options["dropout_p"] = self.dropout
        if self.transform == "softcap":
            options["softcap"] = 50.0  # Gemma 2 has this.
        if self.transform == "alibi":
            options["alibi_slopes"] = torch.logspace(
                -8 / self.heads, -8, self.heads, 2, device=device
            )
        shapes = [
            (self.heads, self.seq_q, self.dim),
            (self.kv_heads, self.seq_k, self.dim),
            (self.kv_heads, self.seq_k, self.dim_v),
        ]
        query, key, value = (normal(*shape).requires_grad_(self.backward) for shape in shapes)
        grad_out = normal(self.heads, self.seq_q, self.dim_v)
        direction = tuple(normal(*shape) for shape in shapes if "tangent" in self.passes)
        return Inputs(query, key, value, grad_out, options, direction)

    def flop(self, direction: str) -> float:
        """Of the unmasked scores alone."""
        scores = float(self.seq_q * self.seq_k)
        if self.causal:
            side = min(self.seq_q, self.seq_k)
            scores = side * side / 2 + (self.seq_q - side) * self.seq_k
        if self.hides_scores:
            scores *= masks.visible_share(self.mask, self.mask_sizes)
        if self.packed_lengths:
            scores *= sum(n * n for n in self.packed_lengths) / (self.batch * self.seq_q**2)
        if self.step_lengths:
            scores = sum(q * (k - (q - 1) / 2) for q, k in self.step_lengths) / self.batch
        return PRODUCTS[direction] * self.batch * self.heads * scores * (self.dim + self.dim_v)


def listed() -> list[Workload]:
    def parse(kind: Any, text: str) -> Any:
        return text == "1" if kind is bool else kind(text)

    types = {field.name: field.type for field in fields(Workload)}
    with Path(__file__).with_name("workloads.csv").open() as file:
        return [
            Workload(**{name: parse(types[name], text) for name, text in row.items()})
            for row in csv.DictReader(file)
        ]


def positive(text: str) -> int:
    if not text.strip().isdigit() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"'{text}' is not a positive integer")
    return int(text)


def _shape(text: str) -> list[int]:
    sizes = [positive(part) for part in text.split(",")]
    if len(sizes) != 4:
        raise argparse.ArgumentTypeError(f"'{text}' is not four sizes, as in 4,16,4096,128")
    return sizes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="*", help="listed workloads or groups, or 'all'")
    parser.add_argument("--kernel", choices=("auto", "sm80", "sm90"), default="auto")
    own = parser.add_argument_group("a shape of your own")
    own.add_argument("--shape", type=_shape, metavar="B,H,S,D")
    own.add_argument("--kv-heads", type=positive, help="default: H")
    own.add_argument("--seq-k", type=positive, help="default: S")
    own.add_argument("--dim-v", type=positive, help="default: D")
    own.add_argument("--dtype", choices=DTYPES, help="default: bf16")
    own.add_argument("--causal", action="store_true")


def selected(options: argparse.Namespace, default_shape: list[int] | None) -> list[Workload]:
    """What the options name; failing that the default shape, or else the dense group."""
    shape = options.shape or (None if options.names else default_shape)
    details = (options.kv_heads, options.seq_k, options.dim_v, options.dtype, options.causal)
    if shape is None and any(details):
        raise CommandError("--kv-heads, --seq-k, --dim-v, --dtype and --causal go with --shape")

    rows, chosen = listed(), []
    for name in options.names or ([] if shape else ["dense"]):
        matches = [row for row in rows if name in (row.name, row.group, "all")]
        if not matches:
            groups = ", ".join(dict.fromkeys(row.group for row in rows))
            names = ", ".join(row.name for row in rows)
            raise CommandError(f"no workload '{name}'. Groups: {groups}. Workloads: {names}")
        chosen += [row for row in matches if row not in chosen]
    if shape:
        batch, heads, length, dim = shape
        kv_heads = options.kv_heads or heads
        if heads % kv_heads:
            raise CommandError(f"--kv-heads {kv_heads} does not divide the {heads} heads")
        sizes = (batch, heads, kv_heads, length, options.seq_k or length, dim, options.dim_v or dim)
        chosen.append(Workload("custom", "custom", *sizes, options.dtype or "bf16", options.causal))
    return chosen
