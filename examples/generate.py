"""Times eager `generate` of a random Llama in transformers, on torch's SDPA and on cute_attn."""

import statistics
import time
from typing import Any

import torch
import transformers

from cute_attn.integrations.transformers import register

NEW_TOKENS, ROUNDS = 64, 21


def seconds(model: Any, attention: str, tokens: torch.Tensor, mask: torch.Tensor) -> float:
    model.set_attn_implementation(attention)
    start = time.perf_counter()
    model.generate(tokens, attention_mask=mask, max_new_tokens=NEW_TOKENS, do_sample=False).cpu()
    return time.perf_counter() - start


def main() -> None:
    register()
    on_gpu = torch.cuda.is_available()
    device, width, layers, prompt = ("cuda", 2048, 8, 2048) if on_gpu else ("cpu", 128, 1, 16)
    config = transformers.LlamaConfig(
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        num_attention_heads=16,
        num_key_value_heads=4,
        max_position_embeddings=prompt + NEW_TOKENS,
        vocab_size=1000,
        pad_token_id=0,
        eos_token_id=None,
    )
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        for name, padding in (("one prompt", [0]), ("padded batch", [0, 3, 7, prompt // 2])):
            mask = (torch.arange(prompt) >= torch.tensor(padding)[:, None]).long()
            tokens = torch.randint(1, config.vocab_size, mask.shape)
            # The host's speed drifts, so each round is compared within itself. The median leaves
            # out the first, in which torch's back end plans each length.
            rounds = [
                [seconds(model, x, tokens, mask) for x in ("sdpa", "cute_attn")]
                for _ in range(ROUNDS)
            ]
            theirs, ours = (statistics.median(column) for column in zip(*rounds, strict=True))
            low, ratio, high = statistics.quantiles(a / b for a, b in rounds)
            print(
                f"{name} on {device}: {theirs * 1e3:.0f} ms -> {ours * 1e3:.0f} ms, "
                f"{ratio:.3f}x (quartiles {low:.3f} and {high:.3f})"
            )


if __name__ == "__main__":
    main()
