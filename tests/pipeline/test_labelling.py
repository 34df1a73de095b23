import csv
import json
from dataclasses import replace

import fitting
import pytest
import torch

import haltwise as hw
from haltwise.data.samples import Samples
from haltwise.fitting.labelling import with_labels
from haltwise.fitting.rows import PARTIAL, HeldOutRows
from haltwise.selection.shortlist import Candidate

pytestmark = pytest.mark.filterwarnings("ignore::haltwise.HaltwiseWarning")
INPUTS, LABELS = fitting.parity_data(400, seed=7)


@pytest.fixture
def bold(parity_model):
    """Its list holds a rule that changes some answers: the first exit alone guesses on a quarter of the rows."""
    fitted = fitting.fresh(parity_model)
    first, *others = fitted.record.shortlist.fixed
    shortlist = replace(fitted.record.shortlist, fixed=[Candidate(first.rule, 1e-4, 0.1, 0.1), *others])
    return type(fitted)(fitted.model, replace(fitted.record, shortlist=shortlist))


def read(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def write(path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return path


def test_labelling_only_the_written_rows_gives_the_losses_of_labelling_all(bold, tmp_path):
    attempts = len(bold.record.ledger.attempts)
    assert hw.calibrate(bold, INPUTS, tolerance=0.2, to_label=tmp_path / "ask.csv") is bold
    assert len(bold.record.ledger.attempts) == attempts
    rows = [int(row["row"]) for row in read(tmp_path / "ask.csv")]
    assert 20 < len(rows) < 120

    file = write(tmp_path / "done.csv", [("row", "label"), *((row, int(LABELS[row - 1])) for row in rows[::-1])])
    few = hw.calibrate(bold, INPUTS, tolerance=0.2, labels=file, out=tmp_path / "run")
    every = hw.calibrate(bold, (INPUTS, LABELS), tolerance=0.2)
    for candidate in bold.record.shortlist.sequence(few.record.limit, len(INPUTS)):
        assert torch.equal(*(each.record.calibration.tallies[candidate.rule].losses for each in (few, every)))
    assert few.certificate.loss == every.certificate.loss == "accuracy drop"
    assert PARTIAL in few.certificate.caveats
    assert PARTIAL not in every.certificate.caveats
    with pytest.raises(hw.HaltwiseError, match="does not replace it"):
        hw.calibrate(bold, INPUTS, to_label=file)


def test_labels_that_are_swapped_show_on_the_random_rows(bold, tmp_path):
    hw.calibrate(bold, INPUTS, tolerance=0.2, to_label=tmp_path / "ask.csv")
    rows = {int(row["row"]) - 1 for row in read(tmp_path / "ask.csv")}
    swapped = [1 - int(label) if row in rows else None for row, label in enumerate(LABELS)]
    with pytest.raises(hw.HaltwiseError, match="renumber"):
        hw.calibrate(bold, INPUTS, tolerance=0.2, labels=swapped)


def test_a_changed_answer_counts_as_lost_without_a_label_and_may_be_a_gain_with_one(bold):
    rule = bold.record.shortlist.fixed[0].rule
    plain = HeldOutRows(model=bold.model, samples=Samples("tensor", INPUTS))
    first, second, misspelt, *rest = plain.trace([rule]).outcomes[rule].changed.nonzero()[:, 0].tolist()
    labels = [None] * len(INPUTS)
    labels[first] = str(1 - int(plain.truth[first]))
    labels[second] = str(int(plain.truth[second]))
    labels[misspelt] = "one"
    findings = HeldOutRows(model=bold.model, samples=Samples("tensor", INPUTS, labels)).trace([rule])
    losses = findings.outcomes[rule].losses
    assert losses[[first, second, misspelt]].tolist() == [-1, 1, 1]
    assert losses.sum() == 1 + len(rest)
    assert (findings.metric.name, findings.groups.title) == ("agreement", "the reference's answer")


def test_the_command_writes_a_table_and_names_the_command_that_takes_it_back(text_model, tmp_path):
    fitting.fresh(text_model).save(tmp_path / "run")
    texts, labels = fitting.texts(80, seed=9)
    data = write(tmp_path / "logs.csv", [("text", "category"), *zip(texts, [*labels[:9], *[""] * 71], strict=True)])
    asked = fitting.haltwise("calibrate", tmp_path / "run", data, "--to-label", tmp_path / "ask.csv", "--json")
    assert json.loads(asked.stdout)["next"].endswith(f"logs.csv --labels {tmp_path / 'ask.csv'}")
    assert (tmp_path / "ask.csv").read_text().startswith("text,category,row,label\n")
    done = json.loads(fitting.haltwise("calibrate", tmp_path / "run", data, "--json").stdout)
    assert PARTIAL in done["certificate"]["caveats"]


DATA = Samples("text", ["=1+1 is two", "my card", "a loan", "a loan"], ["x", None, None, None])


def test_labels_are_joined_by_row_whatever_a_spreadsheet_did_to_the_file(tmp_path):
    (tmp_path / "done.csv").write_text("Text;Row;Label\na loan;3.0;y\n'=1+1 is two;1;\n;;\n")
    assert with_labels(DATA, tmp_path / "done.csv", None, "single-label").labels == ["x", None, "y", "y"]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([("a loan", 5, "y")], "numbers from 1 to 4"),
        ([("a loan", 2, "y")], "have another 'text'"),
        ([("a loan", 3, "y"), ("a loan", 3, "x")], "labels row 3 both"),
    ],
)
def test_labels_of_other_rows_are_refused(rows, message, tmp_path):
    with pytest.raises(hw.HaltwiseError, match=message):
        with_labels(DATA, write(tmp_path / "done.csv", [("text", "row", "label"), *rows]), None, "single-label")


def test_a_score_needs_every_label():
    values = INPUTS[:90, 0].tolist()
    with pytest.raises(hw.HaltwiseError, match="a label on every calibration row"):
        hw.fit(fitting.small(1), (INPUTS[:90], values), calibration=(INPUTS[90:180], [None, *values[1:]]))
