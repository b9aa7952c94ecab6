"""Generate text with SmolLM2-135M: one compilation serves the prompt and every later token.

    pip install '.[examples]' torch transformers onnxscript
    python examples/generate_text.py FOLDER "Why is the sky blue?" --tokens 100 --compare

The first run downloads the model (270 MB) and exports it to FOLDER (540 MB). Only that needs torch,
transformers and onnxscript. The extra leaves them out because torch's default build brings several
GB of GPU libraries; its CPU build will do.
"""

import argparse
import importlib.util
import itertools
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import tensorkiln as kiln

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
END_OF_TURN = "<|im_end|>"
CONTEXT = 8192  # the longest text that the model was trained on, in tokens
LONGEST_ANSWER = 512


def export(path: Path) -> None:
    """Write the model as (new tokens, cache) -> (logits, longer cache)."""
    import torch
    from transformers import AutoModelForCausalLM, DynamicCache

    class Step(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = AutoModelForCausalLM.from_pretrained(REPOSITORY, dtype=torch.float32)

        def forward(self, input_ids, past):
            cache = DynamicCache()
            for layer, (keys, values) in enumerate(zip(past[::2], past[1::2])):
                cache.update(keys, values, layer)
                # `update` joins its arguments to an empty tensor, which would be exported too.
                cache.layers[layer].keys, cache.layers[layer].values = keys, values
            seen = torch.arange(past[0].shape[2] + input_ids.shape[1])
            positions = torch.arange(input_ids.shape[1]) + past[0].shape[2]
            logits = self.model(
                input_ids,
                attention_mask=(seen <= positions[:, None])[None, None],
                position_ids=positions[None],
                past_key_values=cache,
            ).logits
            return logits, *(part for layer in cache.layers for part in (layer.keys, layer.values))

    step = Step().eval()
    config = step.model.config
    parts = [f"{n}.{kind}" for n in range(config.num_hidden_layers) for kind in ("key", "value")]
    past = [torch.zeros(1, config.num_key_value_heads, 7, config.head_dim) for _ in parts]
    past_length = torch.export.Dim("past", min=0, max=CONTEXT)
    program = torch.onnx.export(
        step,
        (torch.zeros(1, 5, dtype=torch.int64), past),
        input_names=["input_ids", *(f"past.{part}" for part in parts)],
        output_names=["logits", *(f"present.{part}" for part in parts)],
        dynamic_shapes=({1: torch.export.Dim("new", max=CONTEXT)}, [{2: past_length}] * len(past)),
        verbose=False,
    )
    # An export that is interrupted must not leave a file that the next run would take for whole.
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        partial = Path(folder, path.name)
        program.save(partial, external_data=False)
        partial.replace(path)


def generate(session, prompt: list[int]) -> Iterator[int]:
    """The likeliest next token, again and again. Each step's cache is the next one's input."""
    past = session.get_inputs()[1:]
    cache = [np.zeros((1, part.shape[1], 0, part.shape[3]), np.float32) for part in past]
    names, new = [part.name for part in past], prompt
    while True:
        feed = {"input_ids": np.array([new], np.int64), **dict(zip(names, cache))}
        logits, *cache = session.run(None, feed)
        new = [int(logits[0, -1].argmax())]
        yield new[0]


def timed(session, name: str, prompt: list[int], count: int, end: int | None) -> list[int]:
    """Up to `count` tokens, or to the token `end`. Prints how long they took."""
    tokens, times = [], [time.perf_counter()]
    for token in itertools.islice(generate(session, prompt), count):
        tokens.append(token)
        times.append(time.perf_counter())
        if token == end:
            break
    first, *later = np.diff(times) * 1000
    pace = f", then {np.mean(later):.1f} ms for each of {len(later)} more" if later else ""
    print(f"{name}: {first:.0f} ms to the first token{pace}")
    return tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="where the exported model is kept")
    parser.add_argument("prompt", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--tokens", type=int, help="write exactly this many, even past the answer")
    parser.add_argument("--compare", action="store_true", help="check against ONNX Runtime")
    options = parser.parse_args()

    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    prompt = tokenizer.encode(CHAT.format(options.prompt)).ids
    count, end = options.tokens, None
    if count is None:
        count, end = LONGEST_ANSWER, tokenizer.token_to_id(END_OF_TURN)
    if not 0 < count <= CONTEXT - len(prompt):
        parser.error(f"--tokens must be positive, and with the prompt at most {CONTEXT}")
    if options.compare and not importlib.util.find_spec("onnxruntime"):
        parser.error("--compare needs ONNX Runtime: pip install onnxruntime")

    path = options.folder / "smollm2.onnx"
    if not path.exists():
        if not all(map(importlib.util.find_spec, ("torch", "transformers", "onnxscript"))):
            parser.error("the export needs: pip install torch transformers onnxscript")
        print(f"exporting {REPOSITORY} to {path}")
        export(path)

    start = time.perf_counter()
    session = kiln.InferenceSession(path)
    print(f"compiled in {time.perf_counter() - start:.1f} s")
    tokens = timed(session, "tensorkiln", prompt, count, end)
    print(f"\n{tokenizer.decode(tokens)}\n")

    if options.compare:
        import onnxruntime

        expected = timed(onnxruntime.InferenceSession(path), "ONNX Runtime", prompt, count, end)
        for position, (ours, theirs) in enumerate(zip(tokens, expected)):
            if ours != theirs:
                sys.exit(f"token {position} is {ours}, but ONNX Runtime's is {theirs}")
        print(f"all {len(tokens)} tokens agree")


if __name__ == "__main__":
    main()
