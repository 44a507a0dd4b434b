"""The summary of a dense mask, which a forward and its backward share."""

import pytest
import torch
from support import additive, assert_same, calls_to_us, operands, ours, patchy_mask
from torch.utils.checkpoint import checkpoint

import cute_attn
from cute_attn import accuracy
from cute_attn._api.attention import bind
from cute_attn._api.options import Options
from cute_attn._ops import attention as ops
from cute_attn._ops.summary import SUMMARIZE, with_summary

QUERIES, KEYS = 300, 592


def inputs_and_mask(device, kind="bool", leading=()):
    mask = patchy_mask((*leading, QUERIES, KEYS), device)
    inputs = operands(device, 2, 3, QUERIES, 32, KEYS)
    return inputs, mask if kind == "bool" else additive(mask, inputs[0].dtype)


def attention(*tensors, **options):
    return cute_attn.sdpa(*tensors, deterministic=True, **options)


@pytest.mark.parametrize("kind", ["bool", "additive"])
def test_one_op_makes_it_for_both_passes(device, kind):
    inputs, mask = inputs_and_mask(device, kind)
    with calls_to_us() as calls:
        ours(inputs, inputs[0], attn_mask=mask)
    assert calls == ["summarize", "forward", "backward"]


@pytest.mark.parametrize("kind", ["bool", "additive"])
def test_the_gpu_reads_the_mask_once(gpu, kind):
    inputs, mask = inputs_and_mask(gpu, kind)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        ours(inputs, inputs[0], attn_mask=mask)
        torch.cuda.synchronize()
    assert sum("cute_attn_summarize" in event.name for event in profile.events()) == 1


def test_key_masks_and_inference_have_none(device):
    inputs, mask = inputs_and_mask(device)
    with calls_to_us() as calls:
        ours(inputs, inputs[0], attn_mask=mask[:1].expand(2, 3, QUERIES, KEYS))
        cute_attn.sdpa(*inputs, mask)
    assert len(calls) == 3 and "summarize" not in calls


@pytest.mark.parametrize(("batch", "has_one"), [(1, False), (64, True)])
def test_only_large_calls_of_a_few_hundred_keys_have_one_of_an_additive_mask(batch, has_one):
    query = torch.empty(batch, 8, 400, 64, device="meta", requires_grad=True)
    call, *_ = bind(query, query, query, torch.empty(400, 400, device="meta"), Options())
    assert (with_summary(call).summary is not None) == has_one


@pytest.mark.parametrize("leading", [(), (2, 1), (2, 3)], ids=str)
def test_opcheck(device, leading):
    inputs, mask = inputs_and_mask(device, leading=leading)
    call, *_ = bind(*inputs, mask.expand(2, 3, -1, -1), Options(deterministic=True))
    # Its unused bytes are not cleared, so two runs differ.
    torch.library.opcheck(SUMMARIZE, tuple(call), test_utils=["test_schema", "test_faketensor"])
    call.query.requires_grad_()
    torch.library.opcheck(ops.FORWARD, tuple(call._replace(summary=SUMMARIZE(*call))))


def offloaded(*tensors, **options):
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.contiguous, lambda x: x):
        return attention(*tensors, **options)


def checkpointed(*tensors, **options):
    return checkpoint(attention, *tensors, use_reentrant=False, **options)


def compiled(*tensors, **options):
    torch.compiler.reset()
    return torch.compile(attention, fullgraph=True, dynamic=True)(*tensors, **options)


@pytest.mark.parametrize("run", [offloaded, checkpointed, compiled])
def test_an_expanded_mask_under_torchs_machinery(device, run):
    inputs, mask = inputs_and_mask(device, "additive", (2, 1))
    options = {"attn_mask": mask.expand(2, 3, -1, -1)}
    found, expected = (accuracy.results(f, inputs, inputs[0], **options) for f in (run, attention))
    assert_same(found, expected)


def test_vmap_of_an_op_that_has_one(device):
    inputs, mask = inputs_and_mask(device, leading=(2, 1))
    call, *_ = bind(*inputs, mask, Options())
    call = call._replace(summary=SUMMARIZE(*call))
    queries = torch.stack([call.query, -call.query])
    found = torch.vmap(lambda query: ops.FORWARD(query, *call[1:])[0])(queries)
    assert_same(list(found), [cute_attn.sdpa(query, *inputs[1:], mask) for query in queries])
