"""The optimisers, the training step, and `labkit train-hrm`."""

import copy
import math
import os
import signal
import tarfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from sudoku_support import every_step, sample, texts
from support import DEVICES

from labkit.bench import relative_error
from labkit.cli import hrm_training, main
from labkit.cost import count
from labkit.hrm import TRM, act_losses, load_checkpoint, solve
from labkit.hrm.checkpoint import Stored, checkpoint_bytes, read_checkpoint
from labkit.hrm.sudoku.grids import UNITS, to_texts
from labkit.hrm.sudoku.symmetry import augment, fingerprints
from labkit.hrm.training.levels import FastLevels
from labkit.hrm.training.optimizer import Optimizer
from labkit.hrm.training.recipe import Recipe, sudoku_config
from labkit.hrm.training.start import fresh_model
from labkit.hrm.training.trainer import Trainer, clip_slots, one_slot_step, with_hints

ARCH = {"hidden_size": 16, "num_heads": 2, "H_layers": 1, "L_layers": 1, "L_cycles": 1}
ARCH |= {"halt_max_steps": 3, "forward_dtype": "float32"}
MODELS = ["hrm", "trm", "trm_mlp"]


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


def written(file, puzzles):
    file.write_text("\n".join(to_texts(puzzles)))
    return file


def other_forms(puzzles):
    return augment(torch.tensor(puzzles))[0].to(torch.uint8).numpy()


def trained_on(file):
    return set(read_checkpoint(file, {}).extras["trained_on"].tolist())


def updated(settings, gradients, kind="hrm", earlier_steps=0):
    model = fresh_model(sudoku_config(ARCH, kind), settings)
    start = copy.deepcopy(model.inner.state_dict())
    optimizer = Optimizer(model, settings, earlier_steps)
    for step, gradient in enumerate(gradients, earlier_steps + 1):
        for weight in (*model.parameters(), model.inner.puzzle_emb.weights):
            weight.grad = gradient(weight)
        optimizer.prepare(step)
        optimizer.update()
    return start, model.inner.state_dict()


@pytest.mark.parametrize("earlier_steps", [0, 5])
def test_adam_atan2_and_sign_sgd_by_hand(earlier_steps):
    slopes = [lambda weight, g=g: torch.full_like(weight, g) for g in (2.0, -1.0)]
    start, end = updated(recipe(optimizer="adam_atan2"), slopes, earlier_steps=earlier_steps)
    first = math.atan2(0.2, math.sqrt(0.2 / 0.05)) / 0.1
    second = math.atan2(0.08, math.sqrt(0.24 / 0.0975)) / 0.19
    for name in start.keys() - {"H_init", "L_init"}:
        a, b = (1, -1) if name == "puzzle_emb.weights" else (first, second)
        torch.testing.assert_close(end[name], (start[name] * 0.995 - 0.01 * a) * 0.995 - 0.01 * b)


@pytest.mark.parametrize("kind", ["hrm", "trm_mlp"])
def test_muon_is_torchs(kind):
    def slope(seed):
        return lambda w: torch.randn(w.shape, generator=torch.Generator().manual_seed(seed))

    start, end = updated(recipe(), [slope(1), slope(2)], kind)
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
    continued = [settings.rate(n, earlier_steps=55) for n in (60, 65, 110)]
    assert continued == pytest.approx([0.0055 / 2, settings.rate(65), 1e-3])


def test_training_may_give_a_puzzle_fewer_steps_than_the_model_takes():
    settings = recipe(ramp_steps=40, act_steps=4)
    assert [settings.most_steps(n, 512) for n in (1, 20, 99)] == [1, 2, 4]
    assert settings.most_steps(99, 3) == 3


def test_hints_are_right_digits_and_a_third_of_the_most_on_average():
    puzzles, answers = (torch.tensor(grids).repeat(50, 1) for grids in sample())
    hinted, blank = with_hints(puzzles, answers, 0.3), puzzles == 0
    assert ((hinted == answers) | (blank & (hinted == 0))).all()
    assert (hinted[blank] > 0).float().mean() == pytest.approx(0.1, abs=0.01)


def test_only_a_slot_with_an_outsized_gradient_is_clipped():
    level, h = torch.nn.Identity(), torch.zeros(4, 1, 1, requires_grad=True)
    clip_slots(level, 2.0)
    level(1 * h).backward(torch.tensor([0.0, -1, 2, -17]).view_as(h))
    assert h.grad.flatten().tolist() == pytest.approx([0, -1, 2, -10])


@pytest.mark.parametrize(("kind", "width", "heads"), [("trm", 128, 4), ("hrm", 256, 8)])
def test_the_heads_start_on_rows_columns_and_boxes(kind, width, heads):
    config = sudoku_config({"hidden_size": width, "num_heads": heads}, kind)
    segment = fresh_model(config, recipe()).inner
    inputs = torch.tensor(sample()[0]).long() + 1
    x = segment.embed({"inputs": inputs, "puzzle_identifiers": 0 * inputs[:, 0]})[:, 1:]
    h = (x + segment.H_init + segment.L_init).float()
    qkv = segment.L_level.layers[0].self_attn.qkv_proj(h).unflatten(-1, (3, heads, -1))
    q, k, _ = qkv.permute(2, 0, 3, 1, 4)
    weights = (q @ k.mT * config.head_dim**-0.5).softmax(-1)  # [puzzles, heads, 81, 81]
    for head, units in enumerate(UNITS.reshape(3, 9, 9)):
        within = weights[:, head, units[:, :, None], units[:, None, :]].sum(-1)
        assert within.min() > 0.9


@pytest.mark.parametrize(("decay", "share"), [(0.999, 9 / 11), (0.1, 0.9)])
def test_the_result_is_the_moving_average(decay, share):
    settings = recipe(average=decay)
    trainer = Trainer(fresh_model(sudoku_config(ARCH, "trm"), settings), settings, *sample())
    expected = copy.deepcopy(trainer.model.state_dict())
    for newest in (0.9, share):
        trainer.advance(1)
        expected = {k: expected[k].lerp(v, newest) for k, v in trainer.model.state_dict().items()}
    torch.testing.assert_close(dict(trainer.result().state_dict()), expected)
    assert not torch.allclose(expected["inner.lm_head.weight"], trainer.model.inner.lm_head.weight)


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("device", DEVICES)
def test_training_learns_and_leaves_the_callers_seed_alone(device, kind):
    settings = recipe(steps=45, ramp_steps=100, weight_decay=0.0)
    model = fresh_model(sudoku_config(ARCH | {"H_cycles": 2}, kind), settings)
    puzzles, answers = sample()
    half_solved = np.where(np.arange(81) % 2, puzzles, answers)
    trainer = Trainer(model.to(device), settings, half_solved, answers)
    before = torch.get_rng_state()
    losses = [trainer.advance(steps)["lm_loss"] for steps in (5, 35, 5)]
    assert losses[2] < 1.8 < math.log(9) < losses[0]
    assert torch.equal(before, torch.get_rng_state())


def test_a_state_from_0_1_0_resumes_and_ends_where_that_release_did(tmp_path):
    with tarfile.open(Path(__file__).with_name("training_0_1_0.tar.gz")) as archive:
        archive.extractall(tmp_path, filter="data")
    assert train(tmp_path / "stopped") == 0
    ours, theirs = (read_checkpoint(tmp_path / name, {}) for name in ("stopped", "whole"))
    torch.testing.assert_close(
        ours.model.state_dict(), theirs.model.state_dict(), atol=1e-3, rtol=0
    )
    assert ours.threshold == theirs.threshold


def gradients_agree(config, device):
    plain, fast = (fresh_model(config, recipe()).to(device).train() for _ in range(2))
    FastLevels(fast, 4).repack()
    inputs, labels = (torch.tensor(grids[:4]).to(device).long() + 1 for grids in sample())
    batch = {"inputs": inputs, "labels": labels, "puzzle_identifiers": 0 * inputs[:, 0]}
    for model in (plain, fast):
        act_losses(*model(model.initial_carry(batch), batch))["total"].backward()
    pairs = zip(fast.parameters(), plain.parameters(), strict=True)
    return all(relative_error(ours.grad, theirs.grad) < 1e-3 for ours, theirs in pairs)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "changes"),
    [*((kind, {}) for kind in MODELS), ("hrm", {"hidden_size": 40, "pos_encodings": "rope"})],
)
def test_the_fast_levels_give_the_plain_models_gradient(kind, changes):
    torch.compiler.reset()
    sizes = {"num_heads": 2, "forward_dtype": "float32", "hidden_size": 64, "L_cycles": 2}
    assert gradients_agree(sudoku_config(sizes | changes, kind), "cuda")


@pytest.mark.parametrize("kind", ["trm", "trm_mlp"])
def test_a_trms_calls_share_one_compiled_level(kind, monkeypatch):
    graphs = []

    def traced_only(function, options, compile=torch.compile, **settings):
        return compile(function, backend=lambda graph, _: graphs.append(graph) or graph, **settings)

    monkeypatch.setattr(torch, "compile", traced_only)
    assert gradients_agree(sudoku_config(ARCH | {"L_cycles": 2}, kind), "cpu")
    assert len(graphs) == 1


def test_a_steps_flops_by_hand():
    """Of 3 x (2 + 1) level calls, the last three also have a backward pass of twice the FLOPs."""
    level = 2 * 3 * 256 * (88 * 16 + 16 * 88)
    heads = 2 * 16 * (81 * 11 + 2)
    config = sudoku_config(ARCH | {"L_cycles": 2}, "trm_mlp")
    assert count(one_slot_step, config).flops == (9 + 2 * 3) * level + 3 * heads


def test_the_command_reports_the_share_of_the_roof(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(hrm_training, "device_name", lambda device: "NVIDIA H100 80GB HBM3")
    monkeypatch.setattr(hrm_training, "count", lambda *_: SimpleNamespace(flops=1e12))
    monkeypatch.setattr(hrm_training, "statistics", SimpleNamespace(median=lambda _: 0.01))
    assert train(tmp_path / "model", "--steps", 2, "--arch", "forward_dtype", "bfloat16") == 0
    assert "run at 300 TFLOP/s, which is 30.3% of the bf16 roof" in capfd.readouterr().err


@pytest.mark.parametrize("kind", ["hrm", "trm_mlp"])
@pytest.mark.parametrize("device", DEVICES)
def test_a_run_that_is_stopped_twice_ends_with_the_same_bits(
    tmp_path, device, kind, monkeypatch, capfd
):
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    on_gpu = device == "cuda"
    options = {"arch": {} if on_gpu else ARCH, "device": device}
    sizes = ["--steps", 200, "--batch-size", 256] if on_gpu else ["--steps", 12]
    sizes += ["--model", kind]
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
    assert not list(tmp_path.glob("parts.*"))
    assert len(solve(texts()[0][:1], parts, device=device)[0].grid) == 81
    assert train(parts, *sizes, **options) == 2


def test_no_form_of_a_test_puzzle_is_trained_on(tmp_path, capfd):
    written(tmp_path / "test.txt", other_forms(sample()[0][:8]))
    (tmp_path / "more.txt").write_text("\n".join([texts()[0][9], "." * 81, "123"]))
    words = ["--test", tmp_path / "test.txt", "--test-count", 5, "--puzzles", tmp_path / "more.txt"]
    assert train(tmp_path / "model", *words, "--steps", 1) == 0
    stored = read_checkpoint(tmp_path / "model", {})
    assert set(stored.extras["trained_on"].tolist()) == set(fingerprints(sample()[0][5:]))
    assert stored.about["recipe"]["puzzles"] == 36
    assert load_checkpoint(tmp_path / "model").config == sudoku_config(ARCH)
    said = capfd.readouterr().err
    assert "line 2: it has several solutions" in said and "line 3: it has 3 characters" in said


def test_a_test_file_is_held_out_whole_unless_it_has_a_count(tmp_path):
    puzzles = sample()[0]
    long = written(tmp_path / "long:2", other_forms(puzzles[[0] * 600 + [1]]))
    short = written(tmp_path / "short.txt", other_forms(puzzles[2:9]))
    assert train(tmp_path / "model", "--test", long, f"{short}:3", "--steps", 1) == 0
    assert trained_on(tmp_path / "model") == set(fingerprints(puzzles[5:]))


def test_a_file_to_train_on_is_not_held_out_whole(tmp_path, capfd):
    puzzles = sample()[0]
    more = written(tmp_path / "more.txt", puzzles[[0, 1, 2] + [3] * 497 + [4, 5]])
    words = ["--puzzles", more, "--test", tmp_path / ".." / tmp_path.name / "more.txt"]
    assert train(tmp_path / "model", *words, "--steps", 1) == 0
    assert "Holding out the first 500 of" in capfd.readouterr().err
    assert trained_on(tmp_path / "model") == set(fingerprints(puzzles[4:]))
    assert train(tmp_path / "other", *words, "--steps", 1, "--test-count", 3) == 0
    assert trained_on(tmp_path / "other") == set(fingerprints(puzzles[3:]))


def test_a_run_replaces_no_partial_file_but_its_own(partial, tmp_path, capfd):
    file, beside = tmp_path / "model", tmp_path / "model.partial"
    beside.write_bytes(partial.read_bytes())
    assert train(file) == 2
    assert "Continue it with --from" in capfd.readouterr().err
    assert beside.read_bytes() == partial.read_bytes()
    assert train(file, "--overwrite", "--max-seconds", 1e-9) == 0
    for content in (partial.read_bytes(), b"notes"):
        beside.write_bytes(content)
        assert train(file) == 2
        assert "is not from this run" in capfd.readouterr().err
        assert beside.read_bytes() == content


def test_a_state_without_the_newer_fields_resumes_to_the_same_bits(tmp_path, capfd):
    assert train(tmp_path / "whole") == train(tmp_path / "parts", "--max-seconds", 1e-9) == 0
    stored = read_checkpoint(tmp_path / "parts.state", {})
    del stored.about["recipe"]["average"], stored.about["recipe"]["from_hash"]
    roles = {"mean", "square", "qkv_proj", "o_proj", "gate_up_proj", "down_proj"}
    assert {k for k in stored.extras if "optimizer" in k} == {f"optimizer/{r}" for r in roles}
    (tmp_path / "parts.state").write_bytes(checkpoint_bytes(stored, torch.float32))
    (tmp_path / "parts.partial").unlink()
    assert train(tmp_path / "parts", "--test", written(tmp_path / "one", sample()[0][:1])) == 2
    assert "--test-count 500" in capfd.readouterr().err
    assert train(tmp_path / "parts") == 0
    assert same_tensors(tmp_path / "parts", tmp_path / "whole")


def same_tensors(one, other):
    theirs = load_file(other)
    return all(torch.equal(tensor, theirs[name]) for name, tensor in load_file(one).items())


@pytest.fixture(scope="module")
def partial(tmp_path_factory):
    """A TRM's 16-bit weights after step 1 of 9. It had puzzles 5 to 19, and held out 0 to 4."""
    folder = tmp_path_factory.mktemp("first")
    source = written(folder / "some.txt", sample()[0][:20])
    words = ["--model", "trm", "--steps", 9, "--batch-size", 2, "--puzzles", source]
    words += ["--test", f"{source}:5", "--max-seconds", 1e-9, "--validation-count", 1]
    for pair in (ARCH | {"forward_dtype": "bfloat16"}).items():
        words += ["--arch", *pair]
    assert main(["train-hrm", str(folder / "model"), "--device", "cpu", *map(str, words)]) == 0
    return folder / "model.partial"


def go_on(file, origin, *words):
    source = written(file.with_name("rest.txt"), sample()[0][[0, 1, *range(20, 30)]])
    words = [file, "--from", origin, "--puzzles", source, "--validation-count", 1, *words]
    return main(["train-hrm", "--device", "cpu", *map(str, words)])


def test_training_continues_from_16_bit_weights_and_its_record_adds_up(partial, tmp_path, capfd):
    weights = {k: v for k, v in load_file(partial).items() if k.startswith("model.")}
    assert {weight.dtype for weight in weights.values()} == {torch.bfloat16}
    second, third = tmp_path / "second", tmp_path / "third"
    assert go_on(second, partial, "--learning-rate", 0, "--arch", "halt_max_steps", 5) == 0
    assert "Step 2 of 9" in capfd.readouterr().err
    assert all(torch.equal(load_file(second)[name], weights[name]) for name in weights)

    assert go_on(third, second, "--steps", 11, "--learning-rate", 1) == 0
    model, about, _ = read_checkpoint(third, {})
    assert isinstance(model, TRM) and model.config.halt_max_steps == 5
    assert not same_tensors(third, second)
    assert [run["step"] for run in (*about["earlier_runs"], about)] == [1, 9, 11]
    assert (about["recipe"]["batch_size"], about["recipe"]["average"]) == (2, 0.999)
    assert trained_on(third) == set(fingerprints(sample()[0][5:30]))


def test_a_continued_run_resumes_to_the_same_bits(partial, tmp_path, capfd):
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    words = ["--steps", 4, "--warmup-steps", 2]
    assert go_on(whole, partial, *words) == 0
    assert go_on(parts, partial, *words, "--max-seconds", 1e-9) == 0
    assert go_on(parts, tmp_path / "parts.partial", *words) == 2
    assert "choose another FILE" in capfd.readouterr().err
    assert go_on(parts, partial, *words) == 0
    assert same_tensors(parts, whole)


def test_what_cannot_be_continued_is_refused(partial, tmp_path, capfd):
    seen = written(tmp_path / "seen.txt", other_forms(sample()[0][[0, 35, 7]]))
    cases = [
        (partial, ["--test", seen], "trained on 1 of the test puzzles", "line 3"),
        (partial, ["--steps", 1], "at step 1 already"),
        (partial, ["--model", "hrm"], "leave out --model"),
        (partial, ["--arch", "hidden_size", 32], "does not fit the config"),
        (partial.with_suffix(".state"), [], "does not record what it was trained on"),
    ]
    for origin, words, *messages in cases:
        assert go_on(tmp_path / "model", origin, *words) == 2
        said = capfd.readouterr().err
        assert all(message in said for message in messages)
    assert not list(tmp_path.glob("model*"))


def test_the_papers_trm_fits_12_mb_with_200_000_fingerprints():
    model = fresh_model(sudoku_config({"hidden_size": 512}, "trm_mlp"), recipe())
    assert sum(weight.numel() for weight in model.parameters()) > 4.8e6
    stored = Stored(model, {}, {"trained_on": torch.arange(200_000)})
    assert len(checkpoint_bytes(stored, model.config.dtype)) < 12e6


@pytest.mark.parametrize("kind", ["trm", "trm_mlp"])
def test_solve_takes_a_trm(kind):
    model = fresh_model(sudoku_config(ARCH, kind), recipe()).eval()
    puzzles = texts()[0][:2]
    grids, _ = every_step(model, puzzles)
    assert [result.grid for result in solve(puzzles, model, device="cpu")] == grids[-1]


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["--arch", "hiden_size", "8"], 2, "did you mean hidden_size"),
        (["--arch", "seq_len", "9"], 2, "Sudoku fixes seq_len"),
        (["--arch", "hidden_size", "wide"], 2, "hidden_size is 'wide'"),
        (["--optimizer", "sgd"], 2, "muon or adam_atan2"),
        (["--learning-rate", "nan"], 2, "learning_rate"),
        (["--average", "1"], 2, "average must be"),
        (["--model", "gpt"], 2, "hrm, trm, trm_mlp"),
        (["--test", "absent:0"], 2, "the count in absent:0"),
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
