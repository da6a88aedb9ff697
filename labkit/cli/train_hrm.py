"""`labkit train-hrm`: its options. `hrm_training` does the work."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource
from filelock import FileLock, Timeout

from ..errors import Refused, whole_number
from .options import check_writable, device_option, overwrite_option, user_path

_DEFAULT_GENERATED = 50_000  # puzzles to train on, where no file is given
_TRM_AVERAGE = 0.999  # the original's


class _TakesFileLists(click.Command):
    """Lets one flag take many files, as in `--test bank/*.txt`. click gives a flag one value."""

    def parse_args(self, context: click.Context, args: list[str]) -> list[str]:
        words: list[str] = []
        flag = None
        for word in args:
            if word.startswith("-"):
                flag = word
            elif flag in ("--puzzles", "--test") and words[-1] != flag:
                words.append(flag)
            words.append(word)
        return super().parse_args(context, words)


@click.command("train-hrm", cls=_TakesFileLists)
@click.argument("file", type=user_path)
@click.option(
    "--puzzles", multiple=True, type=user_path, metavar="FILE...", help="Train on these files."
)
@click.option(
    "--generated",
    type=int,
    help=f"Add this many generated puzzles. Without --puzzles, it is {_DEFAULT_GENERATED}.",
)
@click.option(
    "--test",
    multiple=True,
    metavar="FILE[:N]...",
    help="Keep these files' puzzles, or the first N, out of training in every symmetric form. "
    "Of a file that is also under --puzzles, N is 500 by default.",
)
@click.option("--test-count", type=int, help="Take this as N for each --test file that has none.")
@click.option(
    "--validation-count",
    default=4096,
    help="Choose the halting threshold on this many generated puzzles.",
)
@click.option("--model", help="Choose hrm, which is the default, trm or trm_mlp.")
@click.option(
    "--from",
    "origin_file",
    type=user_path,
    metavar="CHECKPOINT",
    help="Continue from these weights. Their config and recipe become the defaults.",
)
@click.option(
    "--arch",
    nargs=2,
    multiple=True,
    metavar="NAME VALUE",
    help="Set a field of the model's config, as in --arch hidden_size 128.",
)
@click.option(
    "--steps", default=50_000, help="Train up to this optimiser step. Each is one ACT step."
)
@click.option("--batch-size", default=256, help="Set the number of batch slots.")
@click.option("--optimizer", default="muon", help="Choose muon, or the original's adam_atan2.")
@click.option("--learning-rate", default=1e-3, help="Set the highest learning rate.")
@click.option("--weight-decay", default=0.1, help="Decay the weights by this times the rate.")
@click.option("--warmup-steps", default=200, help="Raise the rate over this many steps.")
@click.option(
    "--ramp-steps",
    default=2500,
    help="Raise a puzzle's limit of ACT steps from 1 over this many steps. 0 turns the ramp off.",
)
@click.option(
    "--act-steps",
    default=0,
    help="Give a puzzle at most this many ACT steps in training. 0 is the model's halt_max_steps.",
)
@click.option("--hints", default=0.0, help="Fill in up to this share of each puzzle's blanks.")
@click.option("--halting-weight", default=0.5, help="Weigh the Q losses by this.")
@click.option(
    "--slot-clip",
    default=0.0,
    help="Clip each slot's gradient to this many times the batch's mean. 0 turns that off.",
)
@click.option("--final-ratio", default=0.02, help="End at this share of the highest rate.")
@click.option(
    "--average",
    type=float,
    help=f"Save a moving average of the weights, with this decay. A TRM's is {_TRM_AVERAGE}, and "
    "an HRM's is 0, which turns it off.",
)
@click.option("--loss", default="softmax", help="Choose softmax or stablemax.")
@click.option(
    "--positions", default="grid", help="Start learned positions as grid, or the original's random."
)
@click.option("--seed", default=0, help="Seed the weights, the batches and the generated puzzles.")
@click.option("--max-seconds", default=math.inf, help="Stop after this long, to resume later.")
@device_option
@overwrite_option("Replace FILE and FILE.partial, and do not resume.")
def train_hrm(
    file: Path,
    puzzles: Sequence[Path],
    generated: int | None,
    test: Sequence[str],
    test_count: int | None,
    validation_count: int,
    model: str | None,
    origin_file: Path | None,
    arch: Sequence[tuple[str, str]],
    max_seconds: float,
    device: str,
    overwrite: bool,
    **recipe_fields: Any,
) -> int:
    """Train an HRM or a TRM on Sudoku.

    FILE is the safetensors file to write. The state is saved to FILE.state every minute and on
    Ctrl-C, and the same command resumes from there. The weights alone are saved to FILE.partial,
    for --from.
    """
    from ..hardware.device import resolve_device
    from ..hrm.training import Recipe, sudoku_config
    from ..hrm.training.origin import read_origin
    from .hrm_puzzles import gather_puzzles
    from .hrm_training import TrainingRun, partial_file, state_file

    changes = {name: _int_or_text(value) for name, value in arch}
    if origin_file is None:
        origin = None
        config = sudoku_config(changes, (model or "hrm").lower())
    else:
        if model:
            raise Refused("the checkpoint of --from decides the model; leave out --model")
        if origin_file.resolve() == partial_file(file).resolve():
            raise Refused(f"training {file} would replace {origin_file}; choose another FILE")
        origin = read_origin(origin_file, changes)
        config = origin.model.config
        source = click.get_current_context().get_parameter_source
        for name in recipe_fields:
            if source(name) is ParameterSource.DEFAULT:
                recipe_fields[name] = getattr(origin.recipe, name)
    if recipe_fields["average"] is None:
        recipe_fields["average"] = _TRM_AVERAGE if config.model_name == "TRM" else 0.0
    recipe = Recipe(**recipe_fields)
    if origin and recipe.steps <= origin.step:
        raise Refused(f"{origin_file} is at step {origin.step:,} already; set --steps above that")
    torch_device = resolve_device(device)
    if test_count is not None:
        whole_number("--test-count", test_count)
    whole_number("--validation-count", validation_count)
    if not max_seconds > 0:
        raise Refused("--max-seconds must be above 0")
    if generated is None:
        generated = 0 if puzzles else _DEFAULT_GENERATED
    check_writable(file, may_replace=overwrite or state_file(file).exists())
    if partial_file(file).exists() and not (overwrite or state_file(file).exists()):
        raise Refused(
            f"{partial_file(file)} exists, without a state to resume. Continue it with --from "
            "and another FILE, or pass --overwrite to replace it"
        )
    deadline = time.monotonic() + max_seconds
    try:
        with FileLock(file.with_name(f".{file.name}.lock"), timeout=0):
            data = gather_puzzles(
                puzzles, generated, test, test_count, validation_count, recipe.seed, origin
            )
            run = TrainingRun(file, config, recipe, data, torch_device, origin)
            if state_file(file).exists() and not overwrite:
                run.resume()
            early_status = run.train(deadline)
            if early_status is not None:
                return early_status
            run.finish()
    except Timeout:
        raise Refused(f"another process is training {file}") from None
    return 0


def _int_or_text(text: str) -> int | str:
    """A config reads fractions and choices from text, but not whole numbers."""
    try:
        return int(text)
    except ValueError:
        return text
