"""What each of two processes runs for test_distributed.py: `ranks.py DEVICE CHECK`."""

import contextlib
import sys
import warnings

import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import assert_within_rule, operands
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.experimental import context_parallel
from torch.distributed.tensor.experimental._attention import context_parallel_unshard
from torch.nn.attention import SDPBackend, activate_flash_attention_impl, sdpa_kernel

import cute_attn
from cute_attn import accuracy
from cute_attn.integrations import flash_registry
from cute_attn.integrations.distributed import ring_sdpa


def sharded(mesh, device):
    # The last three have to be gathered: uneven K/V heads, the sequence, and nothing to split.
    for placement, kv_heads, kept in [
        (Shard(0), 4, Shard(0)),
        (Shard(1), 4, Shard(1)),
        (Shard(1), 1, Shard(1)),
        (Shard(1), 3, Replicate()),
        (Shard(2), 4, Replicate()),
        (Replicate(), 4, Replicate()),
    ]:

        def attention(*tensors, placement=placement, kept=kept, **options):
            replicated = (torch.distributed.tensor.DTensor.from_local(x, mesh) for x in tensors)
            shards = [x.redistribute(mesh, [placement]) for x in replicated]
            out, lse = cute_attn.sdpa(*shards, **options)
            assert out.placements == lse.placements == (kept,)
            return out.full_tensor(), lse.full_tensor()

        inputs = operands(device, 2, 12, 70, 64, 90, kv_heads=kv_heads, dtype=torch.float16)
        options = {
            "attn_mask": torch.randn(12, 70, 90, device=device, requires_grad=True),
            "sinks": torch.randn(12, device=device, requires_grad=True),
            "alibi_slopes": torch.rand(2, 12, device=device) / 20,
            "grad_lse": 1 + torch.randn(2, 12, 70, device=device),
            "is_causal": True,
            "enable_gqa": True,
        }
        grad_out = torch.randn_like(inputs[0])
        assert_within_rule(
            accuracy.results(attention, inputs, grad_out, **options), inputs, grad_out, **options
        )

        dense = torch.rand(2, 12, 70, 90, device=device) < 0.7
        options |= {
            "bias": options["attn_mask"],
            "attn_mask": cute_attn.SparseMask.from_dense(dense),
        }
        found = accuracy.results(attention, inputs, grad_out, **options)
        assert_within_rule(found, inputs, grad_out, **options | {"attn_mask": dense})

    with cute_attn.patch(), warnings.catch_warnings():
        warnings.simplefilter("error")
        shard = distribute_tensor(inputs[0], mesh, [Shard(1)])
        out = F.scaled_dot_product_attention(shard, shard, shard)
    assert out.to_local().equal(cute_attn.sdpa(*[shard.to_local()] * 3))


def through_ring(mesh, device, attention, backward_inside, **options):
    inputs = operands(device, 2, 8, 512, 128, dtype=torch.float16)
    grad_out = torch.randn_like(inputs[0])
    *shards, seed = buffers = [x.clone() for x in (*inputs, grad_out)]
    with contextlib.ExitStack() as context:
        context.enter_context(context_parallel(mesh, buffers=buffers, buffer_seq_dims=[2] * 4))
        leaves, seed = [x.clone().requires_grad_() for x in shards], seed.clone()
        out = attention(*leaves, **options)
        if not backward_inside:
            context.close()
        found = [out.detach(), *torch.autograd.grad(out, leaves, seed)]
    with context_parallel(mesh, buffers=buffers, buffer_seq_dims=[2] * 4):
        found = context_parallel_unshard(mesh, found, [2] * 4)
    assert_within_rule(
        dict(zip(("out", "dQ", "dK", "dV"), found, strict=True)), inputs, grad_out, **options
    )


def ring(mesh, device):
    for options in ({"is_causal": True}, {"softcap": 3.0, "scale": 0.2}):
        through_ring(mesh, device, lambda *x, **k: ring_sdpa(*x, mesh, **k), False, **options)


def provider(mesh, device):
    flash_registry.register()
    activate_flash_attention_impl("cute_attn")
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION), torch.profiler.profile() as profile:
        through_ring(
            mesh,
            device,
            lambda *x, **k: F.scaled_dot_product_attention(*x, **k),
            True,
            is_causal=True,
        )
    assert {"cute_attn::forward", "cute_attn::backward"} <= {
        event.name for event in profile.events()
    }


def carry_collectives_through_the_cpu():
    """NCCL does not let two ranks share a card, and with gloo these crash on CUDA tensors."""
    library, functional = (
        torch.library.Library("_c10d_functional", "IMPL"),
        torch.ops._c10d_functional,
    )
    for name in (
        "all_gather_into_tensor",
        "all_reduce",
        "all_to_all_single",
        "reduce_scatter_tensor",
    ):

        def on_the_cpu(tensor, *rest, name=name):
            return functional.wait_tensor(
                getattr(functional, name)(tensor.cpu().contiguous(), *rest)
            ).cuda()

        library.impl(name, on_the_cpu, "CUDA")
    return library


if __name__ == "__main__":
    device, *checks = sys.argv[1:]
    if device == "cuda":
        torch.cuda.set_device(0)
        overrides = carry_collectives_through_the_cpu()
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    mesh = DeviceMesh.from_group(dist.group.WORLD, device)
    for check in checks:
        globals()[check](mesh, device)
        print(check, "passed")
    dist.destroy_process_group()
