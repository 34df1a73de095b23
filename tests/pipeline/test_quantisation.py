"""`fit --runtime onnx --int8`."""

from dataclasses import replace
from pathlib import Path

import fitting
import listing
import pytest
import torch

import haltwise as hw
from haltwise.inference.metrics import ACCURACY_DROP, CHANGED
from haltwise.selection.bounds import RiskLimit
from haltwise.selection.shortlist import Candidate, Shortlist
from haltwise.stopping.rules import Rule

pytestmark = pytest.mark.filterwarnings("ignore::haltwise.HaltwiseWarning")
onnxruntime = pytest.importorskip("onnxruntime")
INPUTS, LABELS = fitting.parity_data(200, seed=2)


@pytest.fixture(scope="module")
def fitted():
    """In int8, whatever the clock said of so small a model."""
    from haltwise.runtimes.onnx.runtime import Int8

    options = {"runtime": "onnx", "int8": True, "tolerance": 0.05, "blocks": ["first"]}
    found = hw.fit(fitting.parity(), fitting.parity_data(600), **options)
    rule = Rule((0, 1), hw.policies.Confidence(0.8))
    graph = found.model.runtime.graph(found.model.staged(rule)[0]).quantised([{"x": INPUTS[:64]}])
    shortlist = replace(found.record.shortlist, families=[[Candidate(rule, 0.2, 0.001, 0.001)]])
    model = replace(found.model, int8=Int8(graph, rule.kept, 0.5))
    forced = type(found)(model, replace(found.record, shortlist=shortlist))
    return fitting.by_estimate(hw.calibrate(forced, fitting.parity_data(300, seed=1)))


def test_the_folder_holds_the_certified_graph_and_the_reference_stays_exact(fitted, tmp_path):
    fitted.save(tmp_path)
    loaded = hw.load(tmp_path, fitting.parity())
    assert torch.equal(loaded(INPUTS).output, fitted(INPUTS).output)
    in_float = type(fitted)(replace(fitted.model, int8=None), fitted.record)
    assert 1e-4 < (loaded(INPUTS).output - in_float(INPUTS).output).abs().median() < 0.5
    assert loaded.exit_costs == pytest.approx([cost / 2 for cost in in_float.exit_costs])
    torch.testing.assert_close(loaded.predict(INPUTS, full=True).output, fitting.parity()(INPUTS))
    with pytest.raises(hw.HaltwiseError, match="certified in int8"):
        hw.load(tmp_path, fitting.parity(), runtime="torch")


def test_what_is_certified_is_what_is_served(fitted):
    from haltwise.fitting.rows import HeldOutRows

    rows = HeldOutRows(model=fitted.model, samples=fitted.read(INPUTS))
    served = fitted(INPUTS)
    traced = torch.stack(rows.logits(fitted.kept))[served.exit, torch.arange(len(INPUTS))]
    torch.testing.assert_close(traced, served.output)
    assert hw.evaluate(fitted, (INPUTS[:32], LABELS[:32]))["timing"][0]["runtime"] == "onnx int8"


@pytest.mark.parametrize("int8", [False, True])
def test_it_exports_that_graph_without_another_attempt(fitted, tmp_path, int8):
    attempts = len(fitted.record.ledger.attempts)
    assert hw.export(fitted, tmp_path / "fast.onnx", int8=int8)["precision"] == "int8"
    output, _ = onnxruntime.InferenceSession(tmp_path / "fast.onnx").run(None, {"x": INPUTS.numpy()})
    assert torch.equal(torch.from_numpy(output), fitted(INPUTS).output)
    assert len(fitted.record.ledger.attempts) == attempts


def test_int8_needs_onnx():
    with pytest.raises(hw.HaltwiseError, match="Add --runtime onnx"):
        hw.fit(fitting.small(), fitting.parity_data(100), int8=True)


def test_the_students_alone_can_be_in_int8():
    from haltwise.data.samples import Samples
    from haltwise.fitting.quantisation import _graphs
    from haltwise.fitting.rows import HeldOutRows
    from haltwise.runtimes.onnx.runtime import Int8

    saved = hw.load(Path(__file__).parents[1] / "saved/format-2/students-int8")
    exact = replace(saved.model, int8=None)
    texts = Samples("text", fitting.texts(80)[0])
    errors = []
    for _, graph in _graphs(exact, saved.rule, texts):
        rows = HeldOutRows(model=replace(exact, int8=Int8(graph, saved.kept)), samples=texts)
        errors.append((rows.logits(saved.kept)[-1] - rows.reference).abs().max())
    whole, students = errors
    assert students < 1e-4 < whole


def test_a_few_labels_do_not_decide_a_reranker_s_precision(reranker, tmp_path, caplog):
    from haltwise.data.sources import read_samples
    from haltwise.fitting.quantisation import in_best_precision

    reranker.save(tmp_path)
    model = hw.load(tmp_path, runtime="onnx").model
    queries = read_samples(listing.queries(40, seed=2), labels="required", output=model.output.name)
    opposite = replace(queries, labels=[label[::-1] for label in queries.labels])
    with caplog.at_level("INFO", "haltwise"):
        for tuning in (queries, opposite):
            in_best_precision(model, reranker.record.shortlist, tuning, reranker.record.limit, 60)
    first, second = (message.partition("loses")[2] for message in caplog.messages if "loses" in message)
    assert first == second


@pytest.mark.parametrize(("student_risk", "quantised"), [(0.0099, (0, 2)), (0.003, (0, 1))])
def test_the_exits_that_are_likely_to_be_served_are_quantised(student_risk, quantised):
    from haltwise.fitting.quantisation import _most_promising

    backed = Candidate(Rule((0, 2), hw.policies.Confidence(0.9)), 0.12, 0.002, 0.004)
    alone = Candidate(Rule((0, 1), hw.policies.Confidence(0.9)), 0.06, student_risk, 0.01)
    whole = Candidate(Rule((2,), hw.policies.Fixed()), 1, 0.001, 0.001)
    shortlist = Shortlist([whole], [[backed, alone]], truncation=2, batch_size=32)
    assert _most_promising(shortlist, RiskLimit(ACCURACY_DROP, 0.01), 2500).kept == quantised


def test_int8_is_judged_on_rows_that_go_as_deep_as_new_ones_will(fitted):
    from haltwise.fitting.quantisation import _as_costly
    from haltwise.fitting.rows import HeldOutRows

    model = replace(fitted.model, int8=None, costs=[0.1, 1.0])
    rows = HeldOutRows(model=model, samples=fitted.read(INPUTS))
    # These rows cost 0.1, about 0.55 and 1.
    bold, middle, safe = (Rule((0, 1), hw.policies.Confidence(each)) for each in (0.5, 0.9, 1.0))
    family = [Candidate(bold, 0.5), Candidate(middle, 0.9), Candidate(safe, 1.0)]
    shortlist = replace(fitted.record.shortlist, families=[family])
    assert _as_costly(bold, shortlist, rows) == middle
    assert _as_costly(middle, shortlist, rows) == safe

    rows.use(replace(model, costs=[0.01, 0.5]))
    hopeful = replace(shortlist, families=[[Candidate(bold, 0.01), *family[1:]]])
    assert _as_costly(bold, hopeful, rows) == middle


def test_the_labels_of_int8_s_changes_count_by_their_number():
    from haltwise.fitting.quantisation import _added_risk

    def risk(worse, better, loss=ACCURACY_DROP):
        extra = torch.tensor([1.0] * worse + [-1.0] * better + [0.0] * (1000 - worse - better))
        return _added_risk(extra, loss)

    assert 0 < risk(1, 5) < risk(5, 1) < 0.002
    assert risk(190, 10) == pytest.approx(0.18, rel=0.1)
    assert risk(6, 0, CHANGED) > 0.006
