"""`labkit train-block`: train a block, save it, and report the saved weights' loss."""

from __future__ import annotations

import os
from pathlib import Path

from ...bench.progress import say
from ...equilibrium import Diverged, load_block, read_corpus, save_block, train
from ...equilibrium.corpus import bigram_loss
from ...equilibrium.training import VALIDATION_SEQUENCES, fresh_block, validation_loss
from ...hardware.device import device_name, resolve_device


def train_block(
    file: Path, text: str | None, overwrite: bool, *, width: int, heads: int, length: int,
    batch_size: int, steps: int, learning_rate: float, seed: int, device: str,
) -> int:  # fmt: skip
    if file.is_dir() or not (file.parent.is_dir() and os.access(file.parent, os.W_OK)):
        raise ValueError(f"{file} cannot be written: name a file in a folder that exists")
    if file.exists() and not overwrite:
        raise ValueError(f"{file} exists; pass --overwrite to replace it")
    corpus, where = read_corpus(text), resolve_device(device)
    block = fresh_block(width, heads, length, seed).to(where)
    try:
        train(block, corpus, steps, batch_size, learning_rate=learning_rate, seed=seed, say=say)
        block.recipe["device"] = device_name(where)
        save_block(block, file)
        say(f"Wrote {file}")
        sequences = corpus.held_out(length, VALIDATION_SEQUENCES)
        loss = validation_loss(load_block(file).to(where), sequences, batch_size)
    except Diverged as error:
        say(f"labkit: {error}; try a lower --learning-rate")
        return 1
    bigram = bigram_loss(corpus, sequences)
    say(f"Validation loss {loss:.3f} nats a byte; a bigram's is {bigram:.3f}")
    return 0
