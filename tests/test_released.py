"""What the first release stored still opens. It made the files in tests/released, on torch 2.13."""

import pytest
import torch
from support import ROOT

from cute_attn import library

RELEASED = ROOT / "tests" / "released"


@pytest.mark.parametrize(
    "text", (RELEASED / "schemas.txt").read_text().splitlines(), ids=lambda x: x.partition("(")[0]
)
def test_an_op_takes_its_released_arguments(text):
    released = torch._C.parse_schema(text)
    op = getattr(torch.ops.cute_attn, released.name.removeprefix("cute_attn::")).default
    assert op._schema.is_backward_compatible_with(released)


def test_an_exported_program_gives_its_results():
    """It calls sdpa with most options, merge, varlen_sdpa and kvcache_sdpa."""
    program = torch.export.load(RELEASED / "program.pt2")
    found = program.module()(*program.example_inputs[0])
    torch.testing.assert_close(list(found), torch.load(RELEASED / "results.pt"))


def test_variants_keep_their_released_fields():
    fields = {"name", "queries", "keys", "dim", "dim_v", "threads", "shared_bytes", "fp32"}
    fields |= {"all_keys", "blocked", "packed", "decodes", "whole_heads", "defers", "does_chores"}
    assert all(fields <= variant.keys() for variant in library.build_info()["variants"])
