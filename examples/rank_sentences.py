"""Rank sentences by how near their meaning is to a query, with all-MiniLM-L6-v2.

    pip install '.[examples]'
    python examples/rank_sentences.py "How do I make my program faster?" [SENTENCE ...]

The first run downloads the model (90 MB) from the Hugging Face Hub.
"""

import argparse

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import tensorkiln as kiln

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
MAX_TOKENS = 256

QUERY = "How do I make my program faster?"
SENTENCES = [
    "The bread needs another ten minutes in the oven.",
    "Profile the code first, then optimise the loops where it spends the most time.",
    "Our train leaves at dawn.",
    "A good compiler can speed up software.",
    "Cheetahs run faster than any other land animal.",
]


def embed(model: kiln.Model, tokenizer: Tokenizer, texts: list[str]) -> np.ndarray:
    """A unit vector for each text: the mean of its tokens' states, without the padding."""
    batch = tokenizer.encode_batch(texts)
    feed = {
        "input_ids": np.array([text.ids for text in batch], np.int64),
        "attention_mask": np.array([text.attention_mask for text in batch], np.int64),
        "token_type_ids": np.array([text.type_ids for text in batch], np.int64),
    }
    states = model.run(feed)["last_hidden_state"]
    mask = feed["attention_mask"][:, :, None]
    means = (states * mask).sum(axis=1) / mask.sum(axis=1)
    return means / np.linalg.norm(means, axis=1, keepdims=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("query", nargs="?", default=QUERY)
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    options = parser.parse_args()

    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.enable_truncation(MAX_TOKENS)
    tokenizer.enable_padding()  # to the longest text of each batch

    # Batch and length stay symbolic, so this one compilation serves both calls below.
    model = kiln.compile(hf_hub_download(REPOSITORY, "onnx/model.onnx"))
    [query] = embed(model, tokenizer, [options.query])
    scores = embed(model, tokenizer, options.sentences) @ query

    print(options.query)
    for score, sentence in sorted(zip(scores, options.sentences), reverse=True):
        print(f"{score:7.3f}  {sentence}")


if __name__ == "__main__":
    main()
