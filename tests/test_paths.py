from pathlib import Path

import pytest

from labkit.paths import WORKBOOK, find_recorded, public_path, public_text, shell_path


@pytest.fixture
def home(tmp_path, monkeypatch):
    (home := tmp_path / "my users" / "alice").joinpath("project").mkdir(parents=True)
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.chdir(home / "project")
    return home


def test_a_public_path_names_no_folder_above_the_current_one(home, monkeypatch):
    assert public_path(home / "project" / "data" / "a.txt") == "data/a.txt"
    assert public_path("../secret/a.txt") == public_path("/srv/a.txt") == ".../a.txt"
    assert public_path(home) == ".../user"
    assert shell_path(Path("a.txt")) == "~/project/a.txt"
    for above in (home.parent, "/"):
        monkeypatch.chdir(above)
        assert public_path(home / "a.txt") == ".../a.txt"


def test_text_loses_its_paths_and_nothing_else(home):
    text = f"No such file: '{home}/a.txt' (see /tmp/torchinductor_alice)"
    assert public_text(text) == "No such file: '.../a.txt' (see .../torchinductor_user)"
    assert public_text(f"<{home}/a>, b:{home}/b, data/square_alice.csv") == (
        "<.../a>, b:.../b, data/square_alice.csv"
    )
    plain = "</var>, 3 GB/s, 1 /s, a / b, matmul/1/64, https://host/tmp/a, /no/such/folder"
    assert public_text(plain) == plain


def test_a_recorded_run_is_found_from_here_then_from_the_root_then_in_labkit(home, monkeypatch):
    root, typed = home / "project", "figures/h100/roofline"
    (root / "start.ipynb").touch()
    (root / "notebooks").mkdir()
    monkeypatch.chdir(root / "notebooks")
    assert find_recorded(typed) == WORKBOOK / typed
    for nearer in (root / typed, root / "notebooks" / typed):
        nearer.mkdir(parents=True)
        assert find_recorded(typed).resolve() == nearer
    assert find_recorded(f"../{typed}").resolve() == root / typed
    assert find_recorded(f"~/project/{typed}") == root / typed
    assert find_recorded("no/such/run") == Path("no/such/run")
