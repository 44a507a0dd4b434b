"""An engine's step for the tests: its pages, and what attention over it should give."""

from dataclasses import dataclass
from itertools import accumulate, pairwise

import pytest
import torch
from support import assert_near_exact, new_memory_is_nan, operands

import cute_attn
from cute_attn import accuracy

FP8 = torch.float8_e4m3fn


def ints(values, device):
    return torch.tensor(list(values), dtype=torch.int32, device=device)


def bits(tensor):
    return tensor.contiguous().view(torch.uint8)


def require_kernel(request, kind):
    """Over a cache, the sm90 family has none for float32, nor for wide heads but MLA's."""
    is_wide = kind.get("dim", 0) > 256 and not kind.get("latent")
    if "sm90" in request.node.callspec.id and (is_wide or kind.get("dtype") == torch.float32):
        pytest.skip("only the sm80 family serves this")


@dataclass
class Step:
    """Each sequence's query, key and value are (heads, rows, dim). The last keys are new."""

    sequences: list
    page_size: int = 16
    latent: bool = False
    descales: tuple = (None, None)
    stored: torch.dtype | None = None

    @classmethod
    def of(
        cls, device, lengths, heads=8, kv_heads=2, dim=64, dim_v=None, dtype=torch.bfloat16, **rest
    ):
        sequences = [
            [x[0] for x in operands(device, 1, heads, q, dim, k, dim_v, kv_heads, dtype)]
            for q, k in lengths
        ]
        if rest.get("latent"):
            sequences = [[q, k, k[..., : v.shape[2]]] for q, k, v in sequences]
        return cls(sequences, **rest)

    def as_stored(self, index, side):
        rows, descale = self.sequences[index][1 + side], self.descales[side]
        scaled = rows if descale is None else rows / descale[index, :, None, None]
        return scaled.clamp(-448, 448).to(FP8) if self.stored == FP8 else scaled.to(rows.dtype)

    def caches(self, table, without_new):
        """NaN fills all that is not in use."""
        pools = []
        for side in (0,) if self.latent else (0, 1):
            like = self.as_stored(0, side)
            shape = (int(table.max()) + 3, self.page_size, like.shape[0], like.shape[2])
            pool = torch.full(shape, torch.nan, device=like.device).to(like.dtype)
            for index, (query, key, _) in enumerate(self.sequences):
                row = torch.arange(key.shape[1] - without_new * query.shape[1], device=like.device)
                bits(pool)[table[index, row // self.page_size], row % self.page_size] = bits(
                    self.as_stored(index, side).transpose(0, 1)[: len(row)]
                )
            pools.append(pool)
        return pools[0], pools[-1][..., : self.sequences[0][2].shape[2]]

    def arguments(self, appends=False):
        device = self.sequences[0][0].device
        queries, keys = ([x[side].shape[1] for x in self.sequences] for side in (0, 1))
        is_used = torch.arange(0, max(keys) + 40, self.page_size) < torch.tensor(keys)[:, None]
        table = torch.full_like(is_used, -1, dtype=torch.int32)
        table[is_used] = torch.randperm(int(is_used.sum())).int()
        table = table.to(device)

        def new(side):
            parts = [x[side][:, x[side].shape[1] - x[0].shape[1] :] for x in self.sequences]
            return torch.cat(parts, dim=1).transpose(0, 1).contiguous()

        return {
            "query": new(0),
            **dict(zip(("key_cache", "value_cache"), self.caches(table, appends), strict=True)),
            "cu_seqlens_q": ints(accumulate(queries, initial=0), device),
            "cache_seqlens": ints(keys, device) - appends * ints(queries, device),
            "block_table": table,
            "max_seqlen_q": max(queries),
            "k_descale": self.descales[0],
            "v_descale": self.descales[1],
        } | ({"key": new(1), "value": new(2)} if appends else {})

    def unfused(self, dtype, alibi_slopes=None, draft_mask=None, **options):
        options = {"is_causal": True, "causal_align": "bottom_right", "enable_gqa": True} | options
        spans = pairwise(accumulate((x[0].shape[1] for x in self.sequences), initial=0))
        parts = []
        for index, (start, end) in enumerate(spans):
            tensors = [self.sequences[index][0].to(dtype)]
            for side, descale in enumerate(self.descales):
                gain = 1 if descale is None else descale[index, :, None, None]
                tensors.append((self.as_stored(index, side).double() * gain).to(dtype))
            if alibi_slopes is not None:
                options["alibi_slopes"] = alibi_slopes[index]
            if draft_mask is not None:
                older = draft_mask.new_ones(end - start, tensors[1].shape[1] - (end - start))
                options["attn_mask"] = torch.cat([older, draft_mask[start:end, : end - start]], 1)
            parts.append(accuracy.unfused(*tensors, return_lse=True, **options))
        out, lse = (torch.cat(x, dim=1) for x in zip(*parts, strict=True))
        return {"out": out.transpose(0, 1), "lse": lse}

    def assert_gives(self, results, **options):
        exact, baseline = (
            self.unfused(dtype, **options) for dtype in (torch.float64, self.sequences[0][0].dtype)
        )
        assert_near_exact(dict(zip(("out", "lse"), results, strict=True)), exact, baseline)

    def check(self, appends=False, batch_invariant=False, **options):
        arguments = self.arguments(appends)
        with new_memory_is_nan():
            found = cute_attn.paged_sdpa(
                **arguments, return_lse=True, batch_invariant=batch_invariant, **options
            )
        expected = self.caches(arguments["block_table"], without_new=False)
        assert bits(arguments["key_cache"]).equal(bits(expected[0]))
        assert bits(arguments["value_cache"]).equal(bits(expected[1]))
        self.assert_gives(found, **options)
        return found
