"""What holds for every task and every kind of output."""

import html
import json
import re
from collections.abc import Callable
from dataclasses import asdict, dataclass

import fitting
import onnxruntime
import pytest
import torch
from saved.make import answer

import haltwise as hw
from haltwise.inference.certificate import guarantee
from haltwise.papers.fewshot import task as fewshot
from haltwise.papers.sparse import task as sparse
from haltwise.tasks.registry import TASKS

pytestmark = pytest.mark.filterwarnings("ignore::haltwise.HaltwiseWarning")
TOLERANCE = 0.3
CHANCE = torch.Generator()


def classes(samples):
    return fitting.parity_data(samples, seed=samples)


def label_sets(samples):
    inputs, labels = classes(samples)
    return inputs, [
        ["odd"] * int(label) + ["plain"] * bool(x != 0) for label, x in zip(labels, inputs[:, 0], strict=True)
    ]


def yes_or_no(samples):
    inputs, labels = classes(samples)
    return inputs, [("no", "yes")[label] for label in labels]


def scores(samples):
    inputs, _ = classes(samples)
    return inputs, 100 + 8 * inputs[:, 0] + 4 * inputs[:, 1] + torch.randn(samples, generator=CHANCE) / 4


def signals(samples):
    matrix = torch.randn(15, 20, generator=torch.Generator().manual_seed(0))
    is_kept = torch.rand(samples, 20, generator=CHANCE) < 0.1
    is_kept[:, 0] = True
    return {"A": matrix, "x": torch.randn(samples, 20, generator=CHANCE) * is_kept}


def photos(samples):
    coarse = 255 * torch.rand(samples // 15, 3, 4, 4, generator=CHANCE)
    return torch.nn.functional.interpolate(coarse, 48, mode="bilinear").byte()


def few_of_each_class(samples):
    images = torch.randint(256, (samples // 3, 16, 16), dtype=torch.uint8, generator=CHANCE)
    return images, samples + torch.arange(len(images)) % (samples // 15)


@dataclass(frozen=True)
class Kind:
    task: str
    #: A built-in name, or the number of outputs of `fitting.small`.
    model: str | int
    data: Callable
    options: dict
    metric: str
    #: `TOLERANCE` as people read it.
    tolerance: str
    has_own_head: bool = False


SPARSE = {"snr": 40, "epochs": 0.2, "steps": 4}
FEW = {"ways": 2, "shots": 2, "epochs": 0.002, "steps": 2, "image_size": 16}
KINDS = {
    "single-label": Kind("pretrained", 2, classes, {}, "accuracy", "30 points", has_own_head=True),
    "score": Kind("pretrained", 1, scores, {}, "error", "30% of the range", has_own_head=True),
    "score-new-head": Kind("pretrained", 3, scores, {}, "error", "30% of the range"),
    "yes-no": Kind("pretrained", 1, yes_or_no, {}, "accuracy", "30 points", has_own_head=True),
    "multi-label-new-head": Kind("pretrained", 3, label_sets, {}, "f1", "30 points"),
    "vamp": Kind("sparse", "vamp", signals, SPARSE, "nmse", "0.3 dB"),
    "lista": Kind("sparse", "lista", signals, SPARSE, "nmse", "0.3 dB"),
    "denoiser": Kind("denoise", "denoiser", photos, {"sigma": 25, "epochs": 0.002}, "psnr", "0.3 dB"),
    "fewshot": Kind("fewshot", "fewshot", few_of_each_class, FEW, "accuracy", "30 points"),
    "maml": Kind("fewshot", "maml", few_of_each_class, FEW, "accuracy", "30 points"),
}
EXPORTING = [name for name, kind in KINDS.items() if kind.task == "pretrained"]


class Case:
    """One `fitted` model, and the same with a rule that takes `exits` whatever the clock said."""

    def __init__(self, kind, folder):
        CHANCE.manual_seed(0)
        self.kind = kind
        self.folder = folder
        self.own_code = fitting.small(kind.model) if kind.task == "pretrained" else None
        model = self.own_code or kind.model
        self.fitted = hw.fit(model, kind.data(150), tolerance=TOLERANCE, out=folder, **kind.options)
        self.test = kind.data(45)
        if kind.task == "sparse":
            self.inputs = self.test["x"] @ self.test["A"].T
        else:
            self.inputs = self.test / 255 if kind.task == "denoise" else self.test[0]
        self.exits = fitting.with_exits(self.fitted, self.inputs) if self.own_code else self._with_learned_stop()

    def _with_learned_stop(self):
        """Untrained, at a threshold that parts the rows if one does. The queries of one task always stop together."""
        network = self.fitted.model.exiting
        torch.manual_seed(0)
        trace = hw.Trace(torch.zeros(9, 2), [torch.randn(9, network.features)] * 2, torch.ones(2))
        policy = hw.policies.LearnedPolicy.for_trace(trace)
        low = 0.0
        high = 1.0
        for _ in range(1 if self.kind.task == "fewshot" else 16):
            threshold = (low + high) / 2
            fitted = fitting.with_rule(self.fitted, policy.using("cumulative", threshold), [0, network.exits - 1])
            exits = answer(fitted, self.inputs).exit
            if exits.min() < exits.max():
                break
            if exits[0] == 0:
                low = threshold
            else:
                high = threshold
        return fitted


@pytest.fixture(scope="module")
def cases():
    """Those that have been fitted so far."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fewshot, "EVALUATED_TASKS", 8)
        patch.setattr(fewshot, "TIMED_BATCHES", 2)
        patch.setattr(sparse, "TIMED_ROWS", 32)
        yield {}


@pytest.fixture
def case(name, cases, tmp_path_factory):
    if name not in cases:
        cases[name] = Case(KINDS[name], tmp_path_factory.mktemp(name))
    return cases[name]


def text_of(page):
    return " ".join(html.unescape(page.read_text(encoding="utf-8")).split())


def test_every_task_is_here():
    """But for the one whose reference has no logits and no clock, which pretrained/test_deferring.py covers."""
    assert {kind.task for kind in KINDS.values()} == set(TASKS) - {"deferring"}


@pytest.mark.parametrize("name", KINDS)
class TestEveryKind:
    def test_a_saved_model_gives_the_same_answers_and_certificate(self, case, tmp_path):
        case.exits.save(tmp_path)
        loaded = hw.load(tmp_path, case.own_code)
        fitting.assert_same(answer(loaded, case.inputs), answer(case.exits, case.inputs))
        assert loaded.certificate == case.exits.certificate
        assert (loaded.task, loaded.exit_names, loaded.timing) == (
            case.kind.task,
            case.exits.exit_names,
            case.exits.timing,
        )

    def test_full_is_the_reference(self, case):
        full = answer(case.exits, case.inputs, full=True)
        last = fitting.with_rule(case.fitted, hw.policies.Fixed(), [case.exits.model.reference])
        torch.testing.assert_close(full.output, answer(last, case.inputs).output, equal_nan=True)
        assert set(full.exit.tolist()) == {len(case.exits.exit_names) - 1}
        if case.kind.has_own_head:
            torch.testing.assert_close(full.output, case.own_code(case.inputs))

    def test_a_batch_equals_its_rows(self, case):
        together = answer(case.exits, case.inputs)
        assert len(together.exit.unique()) > 1 or case.kind.task == "fewshot"
        for row in range(min(len(case.inputs), 10)):
            alone = answer(case.exits, case.inputs[[row]], support=case.inputs[:4])
            assert alone.exit.item() == together.exit[row]
            torch.testing.assert_close(alone.output[0], together.output[row], atol=1e-3, rtol=1e-3)

    def test_evaluate_gives_the_common_figures_and_a_report_in_the_right_unit(self, case, tmp_path):
        report = tmp_path / "report.html"
        figures = json.loads(json.dumps(hw.evaluate(case.exits, case.test, report=report), allow_nan=False))
        assert set(figures) == {
            *("samples", "quality", "verdict", "exits", "exit_shares", "exit_costs", "truncation", "timing"),
            *("hardware", "certificate", "seen_before", "doubts", "report"),
        }
        quality = figures["quality"]
        assert set(quality) >= {"metric", "adaptive", "reference", "truncated", "changed", "gap", "note"}
        assert (quality["metric"], figures["seen_before"]) == (case.kind.metric, 0)
        assert len(figures["exit_shares"]) == len(figures["exits"])
        [timing] = figures["timing"]
        assert set(timing) >= {"batch_size", "speedup_low", "speedup_high", "p95_ms", "ceiling", "truncated_speedup"}
        assert timing["speedup"] == pytest.approx(timing["reference_mean_ms"] / timing["mean_ms"])

        unit = {"accuracy": "{:.2%}", "f1": "{:.2%}", "error": "{:.2%} of the range"}.get(case.kind.metric, "{:.2f} dB")
        assert f"<strong>{unit.format(quality['adaptive'])}</strong>" in text_of(report)
        assert f"{figures['samples']} test samples" in text_of(report)

    def test_fit_writes_a_report_with_its_guarantee_and_other_tolerances(self, case):
        page = text_of(case.folder / "report.html")
        assert guarantee(case.fitted.certificate) in page
        assert f"<td>{case.kind.tolerance}</td>" in page.partition('id="tradeoff"')[2]

    def test_calibrating_without_data_counts_an_attempt(self, case):
        fitted = fitting.fresh(case.fitted)
        certificate = hw.calibrate(fitted, tolerance=0.6).certificate
        assert (certificate.tolerance, certificate.attempts, certificate.overall_confidence) == (0.6, 2, 0.8)
        assert certificate.samples == fitted.certificate.samples
        assert (fitted.certificate.tolerance, fitted.certificate.attempts) == (TOLERANCE, 1)

    def test_the_options_of_other_tasks_are_refused(self, case, tmp_path):
        own = {"pretrained": "label", "sparse": "snr", "denoise": "sigma", "fewshot": "ways"}
        for task, option in own.items():
            if task == case.kind.task:
                continue
            message = re.escape(f"--{option} does not apply to {case.fitted.noun}")
            with pytest.raises(hw.HaltwiseError, match=message):
                hw.fit(case.own_code or case.kind.model, case.test, **{option: 2})
            for verb in (hw.evaluate, hw.calibrate):
                with pytest.raises(hw.HaltwiseError, match=message):
                    verb(case.fitted, case.test, **{option: 2})
        if case.kind.task != "pretrained":
            with pytest.raises(hw.HaltwiseError, match="--runtime does not apply"):
                hw.load(case.folder, runtime="onnx")
            with pytest.raises(hw.HaltwiseError, match="Expected a model that you brought to export"):
                hw.export(case.fitted, tmp_path / "model.onnx")


def run_file(path, inputs):
    session = onnxruntime.InferenceSession(path)
    output, exits = session.run(["output", "exit"], {session.get_inputs()[0].name: inputs.numpy()})
    metadata = {name: json.loads(value) for name, value in session.get_modelmeta().custom_metadata_map.items()}
    return torch.from_numpy(output), torch.from_numpy(exits), metadata


@pytest.mark.parametrize("name", EXPORTING)
class TestEveryOutput:
    def test_the_output_is_what_the_model_and_the_labels_call_for(self, name, case):
        output = case.fitted.model.output
        assert (output.name, output.own) == (name.removesuffix("-new-head"), case.kind.has_own_head)
        inputs, labels = case.test
        result = case.fitted.predict(inputs, full=True)
        if output.name == "score":
            assert (result.score - labels).abs().mean() < (0.5 if output.own else 4)
        elif output.name == "multi-label":
            assert (
                sum(("odd" in ours) == ("odd" in theirs) for ours, theirs in zip(result.labels, labels, strict=True))
                > 30
            )
        else:
            assert result.label == list(labels)

    def test_the_onnx_file_gives_the_folder_s_answers(self, case, tmp_path):
        hw.export(case.exits, tmp_path / "model.onnx")
        output, exits, metadata = run_file(tmp_path / "model.onnx", case.inputs)
        expected = case.exits.predict(case.inputs)
        assert torch.equal(exits, expected.exit)
        torch.testing.assert_close(output, expected.output, atol=1e-3, rtol=1e-3)
        assert hw.Certificate.from_json(metadata["certificate"]) == case.exits.certificate
        assert metadata.items() >= json.loads(json.dumps(case.exits.model.output.decoder.metadata())).items()

    def test_the_audit_counts_the_early_answers_that_changed(self, case):
        hasty = fitting.with_rule(case.fitted, hw.policies.Fixed(0))
        unusual = case.inputs * torch.tensor([-3, 9])
        early = hasty.predict(unusual, audit=1).output
        full = hasty.predict(unusual, full=True).output
        assert hasty.audit["audited"] == len(unusual)
        assert hasty.audit["changed"] == hasty.model.output.changed(early, full).sum()


@pytest.mark.parametrize("name", ["score"])
def test_an_int8_file_of_a_score_has_the_risk_that_it_states(case, tmp_path):
    inputs, labels = scores(100)
    fitted = fitting.fresh(case.fitted)
    data = [torch.cat(pair) for pair in zip(scores(150), (inputs, labels), strict=True)]
    hw.export(fitted, tmp_path / "int8.onnx", int8=True, calibration=tuple(data))
    output, _, metadata = run_file(tmp_path / "int8.onnx", inputs)
    assert metadata["precision"] == "int8"
    assert metadata["score"]["range"] == asdict(fitted.model.output.decoder)["range"]
    reference = fitted.predict(inputs, full=True).output
    risk = fitted.model.output.losses(output, reference, labels).mean()
    assert metadata["certificate"]["certified"]
    assert metadata["certificate"]["risk"] == pytest.approx(float(risk), abs=0.02)
