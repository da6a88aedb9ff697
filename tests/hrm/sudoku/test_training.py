"""The optimisers, the training step, and `labkit train-hrm`."""

import copy
import math
import os
import signal

import pytest
import torch
from safetensors.torch import load_file
from sudoku_support import sample, texts
from support import DEVICES

from labkit.bench import relative_error
from labkit.cli import main
from labkit.hrm import act_losses, load_checkpoint, solve
from labkit.hrm.checkpoint import read_checkpoint
from labkit.hrm.sudoku.grids import to_texts
from labkit.hrm.sudoku.symmetry import augment, fingerprints
from labkit.hrm.training.optimizer import Optimizer
from labkit.hrm.training.recipe import Recipe, fresh_model, sudoku_config
from labkit.hrm.training.trainer import Trainer

ARCH = {"hidden_size": 16, "num_heads": 2, "H_layers": 1, "L_layers": 1, "L_cycles": 1}
ARCH |= {"halt_max_steps": 3, "forward_dtype": "float32"}


def recipe(**changes):
    settings = {"steps": 10, "batch_size": 4, "optimizer": "muon", "learning_rate": 0.01}
    settings |= {"weight_decay": 0.5, "warmup_steps": 0, "ramp_steps": 0, "final_ratio": 1.0}
    return Recipe(**settings | {"loss": "softmax", "positions": "grid", "seed": 0} | changes)


def train(file, *words, arch=ARCH, device="cpu"):
    (source := file.with_name("puzzles.txt")).write_text("\n".join(texts()[0]))
    flags = ["--steps", 9, "--batch-size", 3, "--warmup-steps", 2, "--ramp-steps", 0]
    flags += ["--validation-count", 1, "--device", device, "--puzzles", source]
    flags += [word for pair in arch.items() for word in ("--arch", *pair)]
    return main(["train-hrm", str(file), *map(str, [*flags, *words])])


def updated(settings, gradients):
    model = fresh_model(sudoku_config(ARCH), settings)
    start, optimizer = copy.deepcopy(model.inner.state_dict()), Optimizer(model, settings)
    for step, gradient in enumerate(gradients, 1):
        for weight in (*model.parameters(), model.inner.puzzle_emb.weights):
            weight.grad = gradient(weight)
        optimizer.prepare(step)
        optimizer.update()
    return start, model.inner.state_dict()


def test_adam_atan2_and_sign_sgd_by_hand():
    slopes = [lambda weight, g=g: torch.full_like(weight, g) for g in (2.0, -1.0)]
    start, end = updated(recipe(optimizer="adam_atan2"), slopes)
    first = math.atan2(0.2, math.sqrt(0.2 / 0.05)) / 0.1
    second = math.atan2(0.08, math.sqrt(0.24 / 0.0975)) / 0.19
    for name in start.keys() - {"H_init", "L_init"}:
        a, b = (1, -1) if name == "puzzle_emb.weights" else (first, second)
        torch.testing.assert_close(end[name], (start[name] * 0.995 - 0.01 * a) * 0.995 - 0.01 * b)


def test_muon_is_torchs():
    def slope(seed):
        return lambda w: torch.randn(w.shape, generator=torch.Generator().manual_seed(seed))

    start, end = updated(recipe(), [slope(1), slope(2)])
    for name in (name for name in start if "_level" in name):
        weight = torch.nn.Parameter(start[name].clone())
        peer = torch.optim.Muon([weight], 0.01, weight_decay=0.5, adjust_lr_fn="match_rms_adamw")
        for seed in (1, 2):
            weight.grad = slope(seed)(weight)
            peer.step()
        decayed = start[name] * 0.995**2
        assert relative_error(end[name] - decayed, weight - decayed) < 0.05


def test_the_schedules():
    settings = recipe(steps=110, warmup_steps=10, final_ratio=0.1, ramp_steps=40)
    assert [settings.rate(n) for n in (1, 10, 60, 110)] == pytest.approx([1e-3, 0.01, 0.0055, 1e-3])
    assert [settings.most_steps(n, 16) for n in (1, 20, 40, 99)] == [1, 4, 16, 16]
    assert recipe().most_steps(1, 16) == 16


@pytest.mark.parametrize("device", DEVICES)
def test_training_learns_and_leaves_the_callers_seed_alone(device):
    settings = recipe(steps=45, ramp_steps=100, weight_decay=0.0)
    trainer = Trainer(fresh_model(sudoku_config(ARCH), settings).to(device), settings, *sample())
    before = torch.get_rng_state()
    losses = [trainer.advance(steps)["lm_loss"] for steps in (5, 35, 5)]
    assert losses[2] < 1.8 < math.log(9) < losses[0]
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.gpu
@pytest.mark.parametrize("changes", [{}, {"hidden_size": 40, "pos_encodings": "rope"}])
def test_the_fast_levels_give_the_plain_models_gradient(changes):
    from labkit.hrm.training.levels import FastLevels

    config = sudoku_config(
        {"num_heads": 2, "forward_dtype": "float32", "hidden_size": 64} | changes
    )
    plain, fast = (fresh_model(config, recipe()).cuda().train() for _ in range(2))
    FastLevels(fast, 40).repack()
    inputs, labels = (torch.tensor(grids).cuda().long() + 1 for grids in sample())
    batch = {"inputs": inputs, "labels": labels, "puzzle_identifiers": 0 * inputs[:, 0]}
    for model in (plain, fast):
        act_losses(*model(model.initial_carry(batch), batch))["total"].backward()
    for ours, theirs in zip(fast.parameters(), plain.parameters(), strict=True):
        assert relative_error(ours.grad, theirs.grad) < 1e-3


@pytest.mark.parametrize("device", DEVICES)
def test_a_run_that_is_stopped_twice_ends_with_the_same_bits(tmp_path, device, monkeypatch, capfd):
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    on_gpu = device == "cuda"
    options = {"arch": {} if on_gpu else ARCH, "device": device}
    sizes = ["--steps", 200, "--batch-size", 256] if on_gpu else ["--steps", 12]
    assert train(whole, *sizes, **options) == 0
    assert train(parts, *sizes, "--max-seconds", 1e-9, **options) == 0
    assert not parts.exists()
    assert train(parts, *sizes, "--seed", 1, **options) == 2
    assert "seed=0, not 1" in capfd.readouterr().err

    def interrupted(self, steps, advance=Trainer.advance):
        os.kill(os.getpid(), signal.SIGTERM)
        return advance(self, 3)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "advance", interrupted)
        assert train(parts, *sizes, **options) == 128 + signal.SIGTERM
    assert train(parts, *sizes, **options) == 0
    assert "Resuming at step 4" in capfd.readouterr().err
    torch.testing.assert_close(load_file(parts), load_file(whole), rtol=0, atol=0)
    assert not parts.with_name("parts.state").exists()
    assert len(solve(texts()[0][:1], parts, device=device)[0].grid) == 81
    assert train(parts, *sizes, **options) == 2


def test_no_form_of_a_test_puzzle_is_trained_on(tmp_path, capfd):
    moved = augment(torch.tensor(sample()[0][:8]))[0].to(torch.uint8).numpy()
    (tmp_path / "test.txt").write_text("\n".join(to_texts(moved)))
    (tmp_path / "more.txt").write_text("\n".join([texts()[0][9], "." * 81, "123"]))
    words = ["--test", tmp_path / "test.txt", "--test-count", 5, "--puzzles", tmp_path / "more.txt"]
    assert train(tmp_path / "model", *words, "--steps", 1) == 0
    stored = read_checkpoint(tmp_path / "model", {})
    assert set(stored.extras["trained_on"].tolist()) == set(fingerprints(sample()[0][5:]))
    assert stored.about["recipe"]["puzzles"] == 36
    assert load_checkpoint(tmp_path / "model").config == sudoku_config(ARCH)
    said = capfd.readouterr().err
    assert "line 2: it has several solutions" in said and "line 3: it has 3 characters" in said


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["--arch", "hiden_size", "8"], 2, "did you mean hidden_size"),
        (["--arch", "seq_len", "9"], 2, "Sudoku fixes seq_len"),
        (["--optimizer", "sgd"], 2, "muon or adam_atan2"),
        (["--learning-rate", "nan"], 2, "learning_rate"),
        (["--test", "absent"], 2, "does not exist"),
        (["--learning-rate", "1e9"], 1, "overflowed"),
    ],
)
def test_a_run_that_cannot_work_says_why_and_writes_nothing(
    tmp_path, words, status, message, capfd
):
    assert train(tmp_path / "model", *words) == status
    assert message in capfd.readouterr().err
    assert not list(tmp_path.glob("model*"))
