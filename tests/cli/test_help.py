import re

import pytest
from typer.testing import CliRunner

from haltwise.cli import commands
from haltwise.cli.main import app
from haltwise.inference.errors import HaltwiseError


def groups_of(verb):
    """The options under each heading of the verb's help, in the order shown."""
    shown = re.sub(r"\x1b\[[\d;]*m", "", CliRunner().invoke(app, [verb, "--help"]).stdout)
    assert "…" not in shown
    panels = re.findall(r"^[╭┌]─ (.+?) ─(.*?)^[╰└]", shown, re.MULTILINE | re.DOTALL)
    return {title: re.findall(r"^│[ *]{1,4}(--[\w-]+)", body, re.MULTILINE) for title, body in panels}


def test_the_help_of_fit_starts_with_five_options_and_groups_the_rest():
    groups = groups_of("fit")
    assert list(groups) == [
        *("Arguments", "Options", "Data", "Certificate", "How it is served", "Students", "Model"),
        *("Fine-tuning and training", "Sparse recovery", "Denoising", "Few-shot learning", "Running"),
    ]
    assert groups["Options"] == ["--out", "--tolerance", "--time-limit", "--calibration", "--test", "--help"]
    assert groups["Students"] == ["--student", "--unlabelled", "--from"]


@pytest.mark.parametrize("verb", ["demo", "predict", "serve", "evaluate", "calibrate", "export", "reproduce"])
def test_every_verb_shows_its_help_uncut(verb):
    assert "--help" in groups_of(verb)["Options"]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [([], {}), (["--int8"], {"int8": "True"}), (["--no-int8"], {"int8": "False"}), (["--from", "a"], {"from_": "a"})],
)
def test_int8_and_from_are_passed_on_only_when_given(flags, expected, monkeypatch):
    passed = {}

    def fit(options):
        passed.update(options)
        raise HaltwiseError("The options have arrived.")

    monkeypatch.setattr(commands, "fit", fit)
    assert CliRunner().invoke(app, ["fit", "model", "data", "--out", "run", *flags]).exit_code == 2
    assert {name: str(passed[name]) for name in ("int8", "from_") if name in passed} == expected
