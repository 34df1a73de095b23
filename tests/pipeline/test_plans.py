"""Plans that mix runtimes and precisions, as `fit` finds them by default."""

from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import fitting
import listing
import numpy as np
import onnxruntime
import pytest
import torch
import zoo

import haltwise as hw
from haltwise.cli import summary
from haltwise.core.staged import Subset
from haltwise.fitting import compiling
from haltwise.fitting.rows import HeldOutRows
from haltwise.fitting.searching import Ranker
from haltwise.prediction.exported import Exported
from haltwise.runtimes.onnx.graph import Graph
from haltwise.runtimes.profile import LatencyProfile
from haltwise.selection.search import Search
from haltwise.selection.shortlist import Candidate
from haltwise.stopping.rules import Rule
from haltwise.tasks.evaluation import warn_of_shares

pytestmark = pytest.mark.filterwarnings("ignore::haltwise.HaltwiseWarning")
INPUTS, LABELS = fitting.parity_data(200, seed=2)
#: Of `parity`: "first" and the output in int8, and then both in float32.
INT8_WHOLE = 1
WHOLE = 3


@pytest.fixture(scope="module")
def found():
    with fitting.in_auto():
        return hw.fit(fitting.parity(), fitting.parity_data(600), tolerance=0.05, blocks=["first"])


@pytest.fixture(scope="module")
def fitted(found):
    """Certified with int8 first and float32 behind it, whatever the clock said of so small a model."""
    rule = Rule((INT8_WHOLE, WHOLE), hw.policies.Confidence(0.99999))
    fixed = [replace(each, cost=1.0) for each in found.record.shortlist.fixed]
    shortlist = replace(found.record.shortlist, fixed=fixed, families=[[Candidate(rule, 0.2, 0.001, 0.001)]])
    forced = type(found)(found.model, replace(found.record, shortlist=shortlist))
    return fitting.by_estimate(hw.calibrate(forced, fitting.parity_data(300, seed=1)))


def test_the_whole_reference_in_each_precision_is_among_the_plans(found, tmp_path, capsys):
    names = [found.model.exit_name(exit) for exit in range(WHOLE + 1)]
    assert names == ["first, int8", "output, int8", "first", "output"]
    fixed = found.record.shortlist.fixed
    assert [each.rule.is_static for each in fixed] == [False, True, False, True]
    assert [each.is_exact for each in fixed] == [False, False, False, True]

    summary.print_fit(summary.of_fit(found, None) | {"next": ""})
    hw.evaluate(found, (INPUTS[:32], LABELS[:32]), report=tmp_path / "report.html")
    for shown in (capsys.readouterr().out, (tmp_path / "report.html").read_text()):
        assert "the whole reference in onnx int8" in shown


def test_a_static_plan_is_saved_as_one(found, tmp_path):
    *others, whole = found.record.shortlist.fixed
    shortlist = replace(found.record.shortlist, families=[])
    shortlist = replace(shortlist, fixed=[*(replace(each, cost=1.0) for each in others), replace(whole, cost=0.5)])
    fitting.by_estimate(type(found)(found.model, replace(found.record, shortlist=shortlist))).save(tmp_path)
    loaded = hw.load(tmp_path, fitting.parity())
    assert (loaded.verdict, loaded.certificate.certified, loaded.exit_names) == ("static", True, ["output"])
    torch.testing.assert_close(loaded(INPUTS).output, fitting.parity()(INPUTS))


def test_rows_that_int8_is_unsure_of_get_the_reference_s_own_answer(fitted):
    result = fitted(INPUTS)
    exact = fitting.parity()(INPUTS)
    again = result.exit == 1
    assert 0 < again.sum() < len(INPUTS)
    torch.testing.assert_close(result.output[again], exact[again])


def test_an_unused_float_backup_is_no_reason_to_advise_a_shorter_model(fitted, recwarn):
    warn_of_shares(fitted, [1.0, 0.0])
    assert not recwarn
    with pytest.warns(hw.HaltwiseWarning, match="Every input left early"):
        warn_of_shares(fitting.with_rule(fitted, hw.policies.Fixed(), [0, WHOLE]), [1.0, 0.0])


def test_what_is_certified_is_what_is_served(fitted):
    rows = HeldOutRows(model=fitted.model, samples=fitted.read(INPUTS))
    served = fitted(INPUTS)
    traced = torch.stack(rows.logits(fitted.kept))[served.exit, torch.arange(len(INPUTS))]
    torch.testing.assert_close(traced, served.output)
    assert hw.evaluate(fitted, (INPUTS[:32], LABELS[:32]))["timing"][0]["runtime"] == "onnx int8"


def test_the_folder_holds_the_certified_plan_which_torch_runs_in_float32(fitted, tmp_path):
    fitted.save(tmp_path)
    loaded = hw.load(tmp_path, fitting.parity())
    assert torch.equal(loaded(INPUTS).output, fitted(INPUTS).output)
    full = loaded.predict(INPUTS, full=True)
    torch.testing.assert_close(full.output, fitting.parity()(INPUTS))
    assert full.cost.tolist() == [1] * len(INPUTS)
    assert torch.equal(*(each.record.calibration.tallies[each.rule].in_float for each in (loaded, fitted)))

    in_torch = hw.load(tmp_path, fitting.parity(), runtime="torch")
    assert in_torch.facts["precision"] == "float32"
    torch.testing.assert_close(in_torch(INPUTS).output, fitting.parity()(INPUTS))
    in_torch.save(tmp_path)
    assert Exported.in_folder(tmp_path).facts["precision"] == "int8"


def test_inputs_that_the_graph_does_not_take_are_answered_in_torch(text_model):
    fitted = fitting.with_int8(text_model)
    fitted = fitting.with_rule(fitted, hw.policies.Fixed(), [fitted.model.own_reference])
    assert fitted.facts["whole"]
    ids = torch.tensor([[2, 6, 7, 3]])
    expected = fitting.with_rule(text_model, hw.policies.Fixed(), [text_model.model.reference])(input_ids=ids).output
    torch.testing.assert_close(fitted(input_ids=ids).output, expected)
    rounded = fitted(input_ids=ids, attention_mask=torch.ones_like(ids), token_type_ids=torch.zeros_like(ids)).output
    assert 1e-4 < (rounded - expected).abs().max() < 0.5


@pytest.mark.parametrize("int8", [False, True])
def test_it_exports_that_plan_without_another_attempt(fitted, tmp_path, int8):
    attempts = len(fitted.record.ledger.attempts)
    facts = hw.export(fitted, tmp_path / "fast.onnx", int8=int8)
    assert (facts["precision"], facts["reference"]) == ("int8", "float32")
    output, _ = onnxruntime.InferenceSession(tmp_path / "fast.onnx").run(None, {"x": INPUTS.numpy()})
    assert torch.equal(torch.from_numpy(output), fitted(INPUTS).output)
    assert len(fitted.record.ledger.attempts) == attempts


def test_a_model_that_cannot_be_converted_fits_in_torch_and_fit_says_why(caplog):
    model, inputs = zoo.build("branching")
    data = torch.randn(100, *inputs.shape[1:])
    with fitting.in_auto(), caplog.at_level("INFO", "haltwise"):
        fitted = hw.fit(model, data, tolerance=0.2)
    assert fitted.model.runtime.name == "torch"
    assert "stays in torch, without int8. Could not convert the model to ONNX, because" in caplog.text
    with pytest.raises(hw.HaltwiseError, match="Could not convert"):
        hw.fit(model, data, tolerance=0.2, runtime="onnx")


def test_a_model_whose_heads_cannot_be_converted_fits_in_torch(monkeypatch, caplog):
    def refuse(*arguments):
        raise hw.HaltwiseError("Could not convert a head. Use the torch runtime.")

    monkeypatch.setattr("haltwise.runtimes.onnx.graph.Graph.with_heads", refuse)
    with fitting.in_auto(), caplog.at_level("INFO", "haltwise"):
        fitted = hw.fit(fitting.small(), fitting.parity_data(100), blocks=["0"], tolerance=0.2, int8=False)
    assert fitted.model.runtime.name == "torch"
    assert "stays in torch, without int8. Could not convert a head" in caplog.text


@pytest.mark.parametrize("winner", ["torch", "onnx"])
def test_where_both_runtimes_compete_the_one_with_the_faster_plans_serves(winner, monkeypatch):
    ranked = Ranker._ranked

    def with_made_up_times(self, versions, runtime):
        seconds = np.array([[1e-3 if runtime == winner else 1.0], [1.0]])
        profile = LatencyProfile([1], seconds, 0 * seconds, 0 * seconds, {})
        self._policies[runtime] = {hw.policies.Confidence: np.zeros(1)}
        return ranked(replace(self, whole=1.0), [replace(each, profile=profile) for each in versions], runtime)

    monkeypatch.setattr(Ranker, "_ranked", with_made_up_times)
    monkeypatch.setattr(Ranker, "_preparing", 0.0)
    with fitting.in_auto(), patch("haltwise.fitting.pipeline.torch_competes", lambda *_: True):
        fitted = hw.fit(fitting.parity(), fitting.parity_data(400), blocks=["first"], tolerance=0.6, int8=False)
    assert fitted.model.runtime.name == winner


def test_a_fit_tells_the_search_where_an_exit_changes_a_decision():
    with patch.object(Search, "shortlist", autospec=True, side_effect=Search.shortlist) as shortlist:
        hw.fit(fitting.parity(), fitting.parity_data(400), blocks=["first"], tolerance=0.6, runtime="torch", int8=False)
    search = shortlist.call_args.args[0]
    assert search.upsets.any(0).tolist() == [True, False]


def test_a_block_that_int8_slows_down_stays_in_float32(monkeypatch):
    assert compiling.slowed_down([1.0, 3.0, 0.11], [2.0, 2.0, 0.1]) == [1]
    monkeypatch.setattr(compiling, "slowed_down", lambda *_: [0])
    with fitting.in_auto():
        fitted = hw.fit(fitting.small(), fitting.parity_data(100), blocks=["0"], tolerance=0.2)
    [graph] = fitted.model.quantised.values()
    assert [any("Integer" in node.op_type for node in each.graph.node) for each in graph.stages] == [False, True]


def test_a_brief_stall_does_not_make_a_block_seem_slow(monkeypatch):
    class Stalling(hw.Staged):
        """Each stage takes a millisecond, but the first six calls take three."""

        now = calls = 0

        def start(self, inputs):
            return hw.State(inputs)

        def step(self, t, state):
            self.calls += 1
            self.now += 0.003 if self.calls <= 6 else 0.001
            return state

        def read(self, t, state):
            return state.rows

    model = Stalling(3)
    monkeypatch.setattr("haltwise.runtimes.profile.clock", lambda device: model.now)
    monkeypatch.setattr("haltwise.runtimes.onnx.runtime.Sessions", lambda graph: model)
    assert compiling.block_seconds(None, {"x": torch.zeros(4)}) == pytest.approx([0.001] * 3)


class ChannelsLast(torch.nn.Module):
    """It also ends in a softmax, whose logarithm the last exit reads."""

    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = (torch.nn.Linear(*sizes) for sizes in ((3, 16), (16, 16), (16, 2)))

    def forward(self, x):
        return self.c(self.b(self.a(x.permute(0, 2, 3, 1)).relu()).mean((1, 2))).softmax(1)


@pytest.mark.parametrize("kind", ["images", "texts"])
def test_heads_read_the_same_features_from_a_graph_as_from_torch(kind, text_model):
    model, example = text_model.model.backbone.attached, text_model.model.backbone.example
    if kind == "images":
        example = {"x": torch.randn(4, 3, 8, 8)}
        model = hw.attach(ChannelsLast().eval(), example, blocks=["a", "b"])
    graph = Graph.of(Subset(model, range(model.exits)), example, with_heads=False)
    with torch.no_grad():
        found = compiling.tapped_in(graph, model, example)(example)
        torch.testing.assert_close(list(found), list(model.tapped(example)), atol=1e-4, rtol=1e-4)


def test_a_graph_that_differs_from_the_model_answers_nothing(monkeypatch, caplog):
    monkeypatch.setattr("haltwise.runtimes.onnx.runtime.Sessions.tapped", lambda _, __, x: [(x["x"][:, :1], None)])
    with fitting.in_auto(), caplog.at_level("INFO", "haltwise"):
        fitted = hw.fit(fitting.parity(), fitting.parity_data(100), blocks=["first"], tolerance=0.2)
    assert fitted.model.runtime.name == "torch"
    assert "The model's logits in ONNX are" in caplog.text


def test_no_int8_keeps_every_stage_in_float32():
    with fitting.in_auto():
        fitted = hw.fit(fitting.small(), fitting.parity_data(100), int8=False, blocks=["0"], tolerance=0.2)
    assert (fitted.model.runtime.name, fitted.model.quantised) == ("onnx", {})


def test_int8_needs_onnx_runtime():
    with pytest.raises(hw.HaltwiseError, match="Only ONNX Runtime runs int8"):
        hw.fit(fitting.small(), fitting.parity_data(100), int8=True, runtime="torch")


def test_a_tuned_copy_has_an_int8_version_and_the_reference_stays_the_model_that_was_given(tmp_path):
    options = {"blocks": ["0"], "tolerance": 0.2, "epochs": 1, "learning_rate": 1e-2, "out": tmp_path}
    with fitting.in_auto():
        hw.fit(fitting.small(), fitting.parity_data(300), train="oracle", **options)
    loaded = hw.load(tmp_path, fitting.small())
    assert [*loaded.model.quantised] == [loaded.model.backbone.tuned]
    assert not loaded.statics()
    torch.testing.assert_close(loaded.predict(INPUTS, full=True).output, fitting.small()(INPUTS))


@pytest.mark.parametrize("kind", ["tagger", "reranker"])
def test_a_tagger_and_a_reranker_start_again_in_float32_as_their_trace_says(kind, tmp_path):
    rows = listing.tagged(120) if kind == "tagger" else listing.queries(90)
    model = getattr(listing, f"save_{kind}")(tmp_path)
    with fitting.in_auto():
        fitted = hw.fit(model, rows, tolerance=0.3, no_labels=True)
    model = fitted.model
    kept = (model.reference - model.own_reference - 1, model.reference)
    kept = (0, *kept) if kind == "reranker" else (0, model.reference)
    held_out = HeldOutRows(model=model, samples=fitted.read(rows[:40]))
    trace = model.output.trace(held_out.logits(kept), held_out.reference, None, model.costs)
    family = model.output.families(trace)[0]
    policy = family.policy(float(family.scores[:, 0].unique().quantile(0.5, interpolation="midpoint")))
    served = fitting.with_rule(fitted, policy, kept).predict(rows[:40])
    expected = model.output.served(trace, trace.replay(policy))
    assert len(trace.replay(policy).unique()) > 1
    assert (listing.flat(served.output) - listing.flat(expected)).abs().lt(1e-3).float().mean() > 0.95


def test_int8_from_format_2_stays_as_it_was_certified(tmp_path):
    folder = Path(__file__).parents[1] / "saved/format-2/students-int8"
    texts = fitting.texts(20)[0]
    released = hw.load(folder)
    released.save(tmp_path)
    loaded = hw.load(tmp_path)
    loaded.model.served = None  # So that the graph is put together from the saved pieces.
    fitting.assert_same(loaded.predict(texts), released.predict(texts))
    assert loaded.facts["precision"] == "int8"
    with pytest.raises(hw.HaltwiseError, match="certified in int8"):
        hw.load(tmp_path, runtime="torch")
