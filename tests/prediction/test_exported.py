import json
import shutil
import subprocess
import sys
from pathlib import Path

import fitting
import listing
import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from PIL import Image

import haltwise as hw
from haltwise.data.samples import Samples
from haltwise.inference.pixels import ImageProcessor
from haltwise.inference.resizer import Resizer
from haltwise.inference.session import Session

pytestmark = pytest.mark.filterwarnings("ignore::haltwise.HaltwiseWarning")
TEXTS = [*fitting.texts(40, seed=3)[0], "", "Ünknown " * 50]
INPUTS = {
    "text_model": TEXTS,
    "tagger": [*(" ".join(row["tokens"]) for row in listing.tagged(30, seed=3)), ""],
    "reranker": [*listing.queries(20, seed=3), {"query": "pin", "documents": []}],
}
#: Runs a command, and fails if that imports any of what the serving environment lacks.
LEAN = """
import sys
from haltwise.cli.main import app
app(sys.argv[1:], standalone_mode=False)
assert not {"torch", "transformers", "scipy", "onnx", "huggingface_hub", "safetensors"} & sys.modules.keys()
"""


@pytest.fixture(scope="module", params=INPUTS)
def case(request, tmp_path_factory):
    fitted = request.getfixturevalue(request.param)
    file = tmp_path_factory.mktemp("exported") / "fast.onnx"
    assert hw.export(fitted, file)["standalone"]
    return fitted, file, INPUTS[request.param]


def lean(*arguments):
    done = subprocess.run(
        [sys.executable, "-c", LEAN, *map(str, arguments), "--json"], capture_output=True, check=False
    )
    assert done.returncode == 0, done.stderr.decode()
    return json.loads(done.stdout)


def rounded(value):
    return json.loads(json.dumps(value), parse_float=lambda text: pytest.approx(float(text), abs=2e-3))


@pytest.mark.parametrize("full", [False, True])
def test_a_file_gives_the_folder_s_answers_as_arrays(case, full):
    fitted, file, inputs = case
    ours = hw.load(file).predict(inputs, full=full)
    theirs = fitted.predict(inputs, full=full)
    assert isinstance(ours.exit, np.ndarray)
    assert ours.exit.tolist() == theirs.exit.tolist()
    assert len(set(ours.exit.tolist())) > 1 or full
    np.testing.assert_allclose(listing.flat(ours.output), listing.flat(theirs.output), atol=1e-3)
    assert full or np.allclose(ours.cost, theirs.cost)


def test_a_file_runs_all_rows_of_a_call_as_one_pool(case, monkeypatch):
    _, file, inputs = case
    model = hw.load(file)
    run, calls = Session.__call__, []
    monkeypatch.setattr(Session, "__call__", lambda *given, **named: calls.append(given) or run(*given, **named))
    model.predict(inputs, batch_size=2)
    assert len(calls) == 1


def test_the_command_needs_no_torch(case, tmp_path):
    fitted, file, inputs = case
    (tmp_path / "inputs.jsonl").write_text("\n".join(map(json.dumps, inputs)))
    report = lean("predict", file, tmp_path / "inputs.jsonl", "--audit", 1)
    expected = fitted.decoder.columns(fitted.answer(fitted.read(inputs)))["prediction"]
    assert [row["prediction"] for row in report["rows"]] == rounded(expected)
    assert report["audit"]["audited"] > 0


def test_inputs_that_would_go_past_the_last_exit_are_told_apart(case):
    fitted, file, inputs = case
    samples = fitted.read(inputs)
    whole = fitted.answer(samples)
    for model in (fitted, hw.load(file)):
        held = model.answer(samples, last_exit=0)
        assert held.exit.tolist() == whole.exit.clip(max=1).tolist()
        done = np.flatnonzero(held.exit == 0)
        np.testing.assert_allclose(listing.flat(held.output[done]), listing.flat(whole.output[done]), atol=1e-3)


def test_a_file_that_is_not_ours_or_lacks_its_tokenizer_is_refused(case, tmp_path):
    _, file, _ = case
    with pytest.raises(hw.HaltwiseError, match="it is missing"):
        hw.load(shutil.copy(file, tmp_path))
    (tmp_path / "other.onnx").write_text("no model")
    with pytest.raises(hw.HaltwiseError, match="cannot load"):
        hw.load(tmp_path / "other.onnx")
    with pytest.raises(hw.HaltwiseError, match="only predict and serve"):
        hw.evaluate(hw.load(file), TEXTS)


@pytest.fixture(scope="module")
def distilbert(tmp_path_factory):
    """A classifier with its own head, and the folder that was fitted on it for ONNX Runtime."""
    folder = fitting.save_bert(tmp_path_factory.mktemp("distilbert"))
    sizes = {"dim": 16, "n_layers": 2, "n_heads": 2, "hidden_dim": 16, "max_position_embeddings": 24}
    config = transformers.DistilBertConfig(
        vocab_size=19, initializer_range=0.5, id2label=dict(enumerate("abc")), **sizes
    )
    transformers.DistilBertForSequenceClassification(config).save_pretrained(folder)
    run = tmp_path_factory.mktemp("run")
    fitted = hw.fit(folder, fitting.texts(120)[0], tolerance=0.2, runtime="onnx")
    fitting.with_rule(fitted, hw.policies.Fixed(), [fitted.model.reference]).save(run)
    return folder, run


def test_a_folder_for_onnx_keeps_its_graph_also_when_it_is_certified_again(distilbert, tmp_path):
    _, run = distilbert
    (tmp_path / "inputs.jsonl").write_text("\n".join(map(json.dumps, TEXTS)))
    loaded = hw.load(run)
    expected = loaded.predict(TEXTS)
    assert torch.is_tensor(expected.output)
    assert not loaded.model.runtime.converted
    assert [row["prediction"] for row in lean("predict", run, tmp_path / "inputs.jsonl")["rows"]] == expected.label
    again = hw.calibrate(loaded, tolerance=0.6, out=tmp_path / "again")
    assert hw.pipeline(tmp_path / "again").model.certificate == again.certificate


def test_token_types_that_the_model_does_not_take_may_be_given_or_not(distilbert):
    folder, run = distilbert
    session = onnxruntime.InferenceSession(next(run.glob("*/served/model.onnx")))
    assert [each.name for each in session.get_inputs()] == ["input_ids", "attention_mask"]
    tokens = dict(transformers.BertTokenizer.from_pretrained(folder)(TEXTS[:3], padding=True, return_tensors="np"))
    given, _ = session.run(None, tokens)
    del tokens["token_type_ids"]
    np.testing.assert_array_equal(session.run(None, tokens)[0], given)


@pytest.mark.parametrize(
    ("inputs", "options"),
    [
        ("my card", {}),
        ("my card", {"top_k": 2}),
        (["my card", "a loan"], {}),
        (["my card", "a loan"], {"top_k": None, "function_to_apply": "none", "truncation": True}),
        ({"text": "my card", "text_pair": "a loan"}, {}),
        ([{"text": "my card", "text_pair": "a loan"}, "bye"], {"top_k": 1}),
    ],
)
def test_the_pipeline_answers_as_that_of_transformers(distilbert, inputs, options):
    folder, run = distilbert
    expected = transformers.pipeline("text-classification", str(folder))(inputs, **options)
    assert hw.pipeline(run)(inputs, **options) == rounded(expected)
    expected = transformers.pipeline("text-classification", str(folder), **options)(inputs)
    assert hw.pipeline("text-classification", model=run, **options)(inputs) == rounded(expected)


def test_the_pipelines_of_a_tagger_and_a_reranker(tagger, reranker):
    entities = tagger.predict(TEXTS[:2]).entities
    assert (hw.pipeline(tagger)(TEXTS[:2]), hw.pipeline(tagger)(TEXTS[0])) == (entities, rounded(entities[0]))
    with pytest.raises(hw.HaltwiseError, match="'first'"):
        hw.pipeline(tagger, aggregation_strategy="none")("a")
    pair = {"text": "my card", "text_pair": "a loan"}
    expected = transformers.pipeline("text-classification", reranker.model.backbone.source.name)([pair])
    assert hw.pipeline(reranker)([pair]) == rounded(expected)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("Bit", {"size": {"shortest_edge": 37}, "crop_size": {"height": 32, "width": 32}}),
        ("ConvNext", {"size": {"shortest_edge": 32}}),
        ("ConvNext", {"size": {"shortest_edge": 384}}),
        ("ViT", {"size": {"height": 20, "width": 30}}),
        *((kind, {}) for kind in ("Beit", "CLIP", "DeiT", "MobileNetV1", "MobileNetV2", "Siglip")),
    ],
)
def test_images_are_prepared_as_transformers_prepares_them(kind, options, tmp_path):
    getattr(transformers, f"{kind}ImageProcessor")(**options).save_pretrained(tmp_path)
    resizer = Resizer(json.loads((tmp_path / "preprocessor_config.json").read_text()))
    processor = ImageProcessor.read(tmp_path, {}).processor
    for size in ((61, 40), (33, 90)):
        image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8))
        [ours], [theirs] = (each([image])["pixel_values"] for each in (resizer, processor))
        assert np.abs(ours - np.asarray(theirs)).mean() < 0.01


def test_a_file_for_arrays_takes_arrays(parity_model, tmp_path):
    hw.export(parity_model, tmp_path / "parity.onnx")
    inputs, _ = fitting.parity_data(50, seed=5)
    np.save(tmp_path / "inputs.npy", inputs.double().numpy())
    expected = parity_model.predict(inputs).label
    assert [
        row["prediction"] for row in lean("predict", tmp_path / "parity.onnx", tmp_path / "inputs.npy")["rows"]
    ] == expected
    exported = hw.load(tmp_path / "parity.onnx")
    assert exported(inputs.numpy()).output.argmax(1).tolist() == expected
    with pytest.raises(hw.HaltwiseError, match="fitted on tensors"):
        exported.answer(Samples("text", ["a"]))
    broken = inputs.numpy().copy()
    broken[7, 0] = np.nan
    np.save(tmp_path / "broken.npy", broken)
    for given in (tmp_path / "broken.npy", list(broken), (broken,)):
        with pytest.raises(hw.HaltwiseError, match=r"row 7 .* holds NaN"):
            exported.predict(given)
    with pytest.raises(hw.HaltwiseError, match=r"row 7 .* holds NaN"):
        exported(broken)


def test_your_own_code_cannot_be_self_contained(tmp_path):
    with pytest.raises(hw.HaltwiseError, match="your own code"):
        hw.fit(fitting.small(), fitting.parity_data(90), self_contained=True, out=tmp_path)


def test_a_file_reads_the_objects_that_a_folder_reads():
    exported = hw.load(Path(__file__).parents[1] / "saved/exported-79faab7/texts.onnx")
    texts = TEXTS[:3]
    expected = exported.predict(texts).output
    for inputs in (iter(texts), {"text": texts}, [{"id": 1, "text": text} for text in texts], np.array(texts)):
        np.testing.assert_array_equal(exported.predict(inputs).output, expected)
    for inputs in (["a", None], [("a", "b"), "c"]):
        with pytest.raises(hw.HaltwiseError, match="all of one kind"):
            exported.predict(inputs)


def test_the_saved_int8_graph_never_stands_for_the_reference(distilbert, tmp_path):
    fitted = hw.load(distilbert[1])
    fitting.with_rule(fitting.with_int8(fitted), hw.policies.Fixed(), [fitted.model.reference]).save(tmp_path)
    loaded = hw.load(tmp_path)
    expected = fitted.predict(TEXTS, full=True).output
    torch.testing.assert_close(loaded.predict(TEXTS, full=True).output, expected, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(loaded.predict(TEXTS).output, expected, atol=1e-3)
