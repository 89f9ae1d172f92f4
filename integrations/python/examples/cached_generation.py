"""Continues a prompt with distilgpt2, and keeps its key-value blocks in a folder for the next run.

python cached_generation.py FOLDER PROMPT
"""

import json
import sys
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import hetmem

MODEL = "distilbert/distilgpt2"
TOKENS_PER_BLOCK = 16
NEW_TOKENS = 32


def open_cache(model: Any, folder: str) -> hetmem.PrefixCache:
    config = model.config
    layer_bytes = 2 * TOKENS_PER_BLOCK * config.n_embd * model.dtype.itemsize
    fingerprint = f"{MODEL} {model.dtype} {TOKENS_PER_BLOCK}"
    tiers = [("host", "64MiB")]
    return hetmem.PrefixCache(
        config.n_layer, layer_bytes, tiers, store=(folder, "256MiB", fingerprint)
    )


def block(model: Any, lease: hetmem.CacheLease, position: int) -> torch.Tensor:
    """A block in place, as [layer, key or value, head, token, feature]."""
    config = model.config
    values = torch.from_dlpack(lease.block(position)).view(model.dtype)
    return values.view(config.n_layer, 2, config.n_head, TOKENS_PER_BLOCK, -1)


def generate(model: Any, cache: hetmem.PrefixCache, prompt: list[int]) -> list[int]:
    # The model needs at least the last token, to predict the next.
    keys = hetmem.KeyHasher(MODEL).keys(prompt[:-1], TOKENS_PER_BLOCK)
    past = DynamicCache()
    with cache.fetch(keys, blocks=len(keys)) as lease:
        if lease.published:
            prefix = torch.cat([block(model, lease, at) for at in range(lease.published)], dim=3)
            for index, (key, value) in enumerate(prefix):
                past.update(key[None], value[None], index)

        output = model.generate(
            torch.tensor([prompt]), cache=past, max_new_tokens=NEW_TOKENS, do_sample=False
        )

        computed = torch.stack([torch.cat([layer.keys, layer.values]) for layer in past.layers])
        pieces = computed.split(TOKENS_PER_BLOCK, dim=3)
        for position in range(lease.published, len(lease)):
            block(model, lease, position).copy_(pieces[position])
        lease.publish(keys)
    return list(output[0, len(prompt) :].tolist())


def main(folder: str, text: str) -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL)
    prompt = tokenizer.encode(text)
    # How many tokens go through the model in each step. The first step is the prefill.
    steps: list[int] = []
    embedding = model.get_input_embeddings()
    embedding.register_forward_pre_hook(lambda _, inputs: steps.append(inputs[0].numel()))

    with open_cache(model, folder) as cache:
        tokens = generate(model, cache, prompt)
        cache.flush()
        report = {
            "prompt_tokens": len(prompt),
            "prefilled_tokens": steps[0],
            "blocks_from_disk": cache.stats().tiers[-1].hits,
            "tokens": tokens,
            "text": tokenizer.decode(tokens),
        }
    print(json.dumps(report))


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(sys.argv[1], sys.argv[2])
