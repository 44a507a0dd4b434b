"""Shards one attention call by heads, then by sequence, and checks both against one device.

    torchrun --nproc-per-node 2 examples/several_gpus.py

With fewer GPUs than processes it runs on the CPU, over gloo.
"""

import os

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.experimental import context_parallel
from torch.distributed.tensor.experimental._attention import context_parallel_unshard

import cute_attn
from cute_attn.integrations.distributed import ring_sdpa


def by_heads(mesh: DeviceMesh, inputs: list[Tensor]) -> Tensor:
    query, key, value = (distribute_tensor(x, mesh, [Shard(1)]) for x in inputs)
    out = cute_attn.sdpa(query, key, value, is_causal=True)
    assert isinstance(out, DTensor)
    return out.full_tensor()


def by_sequence(mesh: DeviceMesh, inputs: list[Tensor]) -> Tensor:
    query, key, value = inputs
    # Within it, each of the buffers holds this rank's rows only.
    with context_parallel(mesh, buffers=inputs, buffer_seq_dims=[2, 2, 2]):
        out = ring_sdpa(query, key, value, mesh, is_causal=True)
        return context_parallel_unshard(mesh, [out], [2])[0]


def main() -> None:
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = "cuda" if on_gpus else "cpu"
    if on_gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if on_gpus else "gloo")
    ranks = dist.get_world_size()
    mesh = init_device_mesh(device, (ranks,))

    torch.manual_seed(0)
    shape = (1, 4 * ranks, (8192 if on_gpus else 64) * ranks, 128)
    inputs = [torch.randn(shape).to(device, torch.float16) for _ in range(3)]
    expected = cute_attn.sdpa(inputs[0], inputs[1], inputs[2], is_causal=True)
    for sharded in (by_heads, by_sequence):
        torch.testing.assert_close(sharded(mesh, inputs), expected, atol=2e-3, rtol=2e-3)
        if dist.get_rank() == 0:
            print(f"{sharded.__name__} on {ranks} x {device} matches one device at {shape}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
