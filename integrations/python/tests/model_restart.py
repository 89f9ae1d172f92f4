"""Runs the example `cached_generation.py` in new processes, beside the model with no cache."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

EXAMPLE = Path(__file__).parent.parent / "examples/cached_generation.py"
MODEL = "distilbert/distilgpt2"
CONTEXT = (
    "The lighthouse keeper, whose name was Margaret Oyelaran, kept a list of every ship that passed."
    " On Monday she saw a red trawler from Aberdeen, and on Tuesday a grain carrier bound for Riga."
    " On Wednesday the fog was so thick that she saw nothing, and only heard an engine to the north."
    " On Thursday a yacht with a broken mast drifted into the bay, and she rowed out to meet it."
    " Its owner was a retired dentist from Porto, who had been at sea for eleven days without sleep."
)


def plain(text):
    prompt = torch.tensor([AutoTokenizer.from_pretrained(MODEL).encode(text)])
    model = AutoModelForCausalLM.from_pretrained(MODEL)
    return model.generate(prompt, max_new_tokens=32, do_sample=False)[0, prompt.numel() :].tolist()


def cached(folder, text):
    output = subprocess.check_output([sys.executable, EXAMPLE, folder, text], text=True)
    print(output, end="")
    report = json.loads(output)
    assert report["tokens"] == plain(text)
    assert report["prefilled_tokens"] == report["prompt_tokens"] - 16 * report["blocks_from_disk"]
    return report


with tempfile.TemporaryDirectory() as folder:
    first = cached(folder, CONTEXT + " The name of the keeper was")
    second = cached(folder, CONTEXT + " The name of the keeper was")
    other = cached(folder, CONTEXT + " On Friday")

assert first["blocks_from_disk"] == 0
assert second["blocks_from_disk"] == (second["prompt_tokens"] - 1) // 16 >= 6
assert other["blocks_from_disk"] >= 6 and other["tokens"] != first["tokens"]
print("New processes took the prefix from disk, and generated what the model does with no cache.")
