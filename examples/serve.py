"""Serves a small random language model with continuous batching, chunked prefill and CUDA graphs.

Each step takes one new token from every running request, and fills the rest of its budget with
chunks of prompts. The results are then checked against the model run on whole sequences.
"""

import random
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import cute_attn

ON_GPU = torch.cuda.is_available()
DEVICE, DTYPE = ("cuda", torch.bfloat16) if ON_GPU else ("cpu", torch.float32)
HEADS, KV_HEADS, DIM, LAYERS = (16, 4, 128, 8) if ON_GPU else (4, 2, 16, 2)
REQUESTS, SLOTS, LONGEST, NEW_TOKENS = (256, 64, 4096, 128) if ON_GPU else (6, 4, 96, 8)
BUDGET = 16 * SLOTS  # A step takes at most so many tokens.
PAGE_SIZE, VOCABULARY, WIDTH = 16, 1024, HEADS * DIM

Attention = Callable[[int, Tensor, Tensor, Tensor], Tensor]  # It takes the layer's index first.


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LONGEST, WIDTH)
        sizes = {"qkv": (WIDTH, WIDTH + 2 * KV_HEADS * DIM), "out": (WIDTH, WIDTH)}
        sizes |= {"up": (WIDTH, 4 * WIDTH), "down": (4 * WIDTH, WIDTH)}
        self.linears = nn.ModuleDict(
            {f"{name}{i}": nn.Linear(*x) for name, x in sizes.items() for i in range(LAYERS)}
        )
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens: Tensor, positions: Tensor, attention: Attention) -> Tensor:
        norm = partial(F.rms_norm, normalized_shape=(WIDTH,))
        x = self.tokens(tokens) + self.positions(positions)
        for i in range(LAYERS):
            qkv, out, up, down = (self.linears[f"{y}{i}"] for y in ("qkv", "out", "up", "down"))
            # Large queries and keys make attention sharp, so that a wrong key shows in the check.
            heads = 3 * qkv(norm(x)).unflatten(1, (-1, DIM))
            x = x + out(attention(i, *heads.split([HEADS, KV_HEADS, KV_HEADS], 1)).flatten(1))
            x = x + down(F.gelu(up(norm(x))))
        logits: Tensor = self.head(norm(x))
        return logits


@dataclass
class Request:
    tokens: list[int]  # The prompt, and then what has been generated.
    cached: int = 0
    slot: int = -1
    pages: list[int] = field(default_factory=list)
    generated: int = 0


class Engine:
    """Its inputs stay at fixed addresses, so a graph serves all steps within its budget."""

    def __init__(self, model: Model) -> None:
        pages = SLOTS * LONGEST // PAGE_SIZE
        self.model, self.free_pages = model, random.sample(range(pages), pages)
        self.caches = torch.empty(LAYERS, 2, pages, PAGE_SIZE, KV_HEADS, DIM, dtype=DTYPE)
        self.table = torch.zeros(SLOTS, LONGEST // PAGE_SIZE, dtype=torch.int32)
        self.inputs = torch.zeros(2 * BUDGET + 2 * SLOTS + 1, dtype=torch.int32)
        # Steps that only decode have one token a sequence.
        self.steps = {False: self._graphed(BUDGET, BUDGET), True: self._graphed(SLOTS, 1)}

    def _forward(self, budget: int, longest: int) -> Tensor:
        tokens, positions, cached, offsets = self.inputs.split([BUDGET, BUDGET, SLOTS, SLOTS + 1])

        def attention(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            key_cache, value_cache = self.caches[layer]
            return cute_attn.paged_sdpa(
                query, key_cache, value_cache, offsets, cached, self.table, max_seqlen_q=longest,
                key=key, value=value,
            )  # fmt: skip

        logits: Tensor = self.model(tokens[:budget], positions[:budget], attention)
        return logits[offsets[1:] - 1].argmax(1)

    def _graphed(self, budget: int, longest: int) -> Callable[[], Tensor]:
        forward = partial(self._forward, budget, longest)
        if not ON_GPU:
            return forward
        forward()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            chosen = forward()

        def replay() -> Tensor:
            graph.replay()
            return chosen

        return replay

    def _admit(self, request: Request, slot: int) -> None:
        count = -(-(len(request.tokens) + NEW_TOKENS) // PAGE_SIZE)
        request.slot, request.pages = slot, [self.free_pages.pop() for _ in range(count)]
        self.table[slot, :count] = torch.tensor(request.pages)

    def _step(self, running: list[Request]) -> None:
        counts, cached, room = [0] * SLOTS, [0] * SLOTS, BUDGET
        for request in sorted(running, key=lambda x: len(x.tokens) - x.cached):
            counts[request.slot] = min(len(request.tokens) - request.cached, room)
            cached[request.slot], room = request.cached, room - counts[request.slot]
        rows = [
            (x.tokens[i], i)
            for x in sorted(running, key=lambda x: x.slot)
            for i in range(x.cached, x.cached + counts[x.slot])
        ]
        tokens, positions = zip(*rows, *[(0, 0)] * room, strict=True)
        inputs = [*tokens, *positions, *cached, *accumulate(counts, initial=0)]
        self.inputs.copy_(torch.tensor(inputs, device="cpu"))
        chosen = self.steps[max(counts) == 1]().tolist()
        for request in running:
            request.cached += counts[request.slot]
            if request.cached == len(request.tokens):
                request.tokens.append(chosen[request.slot])
                request.generated += 1

    def serve(self, requests: list[Request]) -> None:
        waiting, free_slots = deque(requests), list(range(SLOTS))
        running: list[Request] = []
        while waiting or running:
            while waiting and free_slots:
                running.append(waiting.popleft())
                self._admit(running[-1], free_slots.pop())
            self._step(running)
            for request in [x for x in running if x.generated == NEW_TOKENS]:
                running.remove(request)
                free_slots.append(request.slot)
                self.free_pages += request.pages


def regret(model: Model, request: Request) -> float:
    """How far a chosen token's logit is below the best one, with torch's attention on the whole."""

    def attention(layer: int, *tensors: Tensor) -> Tensor:
        query, key, value = (x.transpose(0, 1)[None] for x in tensors)
        out = F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
        return out[0].transpose(0, 1)

    tokens = torch.tensor(request.tokens)
    logits = model(tokens[:-1], torch.arange(len(tokens) - 1), attention)[-NEW_TOKENS:]
    return float((logits.amax(1) - logits.gather(1, tokens[-NEW_TOKENS:, None])[:, 0]).max())


@torch.no_grad()
def main() -> None:
    random.seed(0)
    torch.manual_seed(0)
    torch.set_default_device(DEVICE)
    model = Model().to(DTYPE)
    lengths = [random.randint(1, LONGEST - NEW_TOKENS) for _ in range(REQUESTS)]
    requests = [Request(random.choices(range(VOCABULARY), k=length)) for length in lengths]
    engine = Engine(model)
    start = time.perf_counter()
    engine.serve(requests)
    seconds = time.perf_counter() - start
    print(
        f"{REQUESTS} requests on {DEVICE} in {seconds:.2f} s: {sum(lengths) / seconds:,.0f} prompt "
        f"tokens/s and {REQUESTS * NEW_TOKENS / seconds:,.0f} generated tokens/s"
    )
    # Rounding may swap two logits that are this close. A token drawn at random is about 2 below.
    worst, allowed = max(regret(model, x) for x in requests[::5]), 0.1 if ON_GPU else 1e-4
    if not worst <= allowed:
        raise SystemExit(f"A token's logit is {worst:.3f} below the best on the whole sequence")
    print(f"The tokens match the model on whole sequences (logits within {worst:.3f} of the best)")


if __name__ == "__main__":
    main()
