import json
import shutil

import fitting
import pytest
import torch
import transformers

import haltwise as hw
from haltwise.inference.manifest import FORMAT
from haltwise.models.sources import open_model
from haltwise.stopping.policies import Confidence, CostAware, Entropy, Fixed, LearnedPolicy, Patience
from haltwise.storage import folder
from haltwise.storage.records import Record

pytestmark = pytest.mark.filterwarnings("ignore::haltwise.HaltwiseWarning")
TEXTS = fitting.texts(40, seed=1)[0]


def edit(path, change):
    settings = json.loads((path / "haltwise.json").read_text())
    change(settings)
    (path / "haltwise.json").write_text(json.dumps(folder.sealed(settings)))


def tighten_the_tolerance(path):
    manifest = path / "haltwise.json"
    manifest.write_text(manifest.read_text().replace("0.05", "0.01"))


def files(path):
    return {file: file.read_bytes() for file in path.rglob("*") if file.is_file()}


@pytest.fixture
def saved(text_model, tmp_path):
    text_model.save(tmp_path / "run")
    return tmp_path / "run"


def test_every_policy_survives_saving(text_model, tmp_path):
    logits = [fitting.with_rule(text_model, Fixed(t)).predict(TEXTS).output for t in range(3)]
    trace = hw.Trace(torch.zeros(40, 3), logits, torch.tensor([0.1, 0.6, 1]))
    learned = [CostAware.fit(trace, 0.02), LearnedPolicy.for_trace(trace).using("cumulative", 0.7)]
    for policy in (Fixed(1), Confidence([0.99, 0.9], 2.0), Entropy(0.1), Patience(2), *learned):
        fitting.with_rule(text_model, policy).save(tmp_path)
        restored = Record.restore(folder.read(tmp_path)).decision.rule.policy
        assert type(restored) is type(policy)
        assert torch.equal(trace.replay(restored), trace.replay(policy))
    assert len(list(tmp_path.glob("haltwise-*"))) == 1


def test_the_folder_holds_json_and_only_the_added_weights(saved):
    assert {path.suffix for path in files(saved)} <= {".json", ".safetensors", ".lock", ".txt"}
    parts = {name.split(".")[0] for name in folder.read(saved).tensors}
    assert parts <= {"heads", "policy", "probe", "expected", "shortlist", "calibration", "ledger"}
    assert json.loads((saved / "haltwise.json").read_text())["format"] == FORMAT


def test_a_failed_save_leaves_the_earlier_model(saved):
    def full_disk(payload):
        raise OSError(28, "No space left on device")

    before = files(saved)
    with pytest.raises(hw.HaltwiseError, match="No space left"):
        folder.write(saved, folder.read(saved).settings, {"heads": {"x": torch.ones(1)}}, full_disk)
    assert files(saved) == before


def test_a_model_that_fails_its_check_does_not_replace_the_earlier_one(text_model, saved):
    def refuse(written):
        assert written.part("heads")
        raise hw.HaltwiseError("It answers otherwise.")

    before = files(saved)
    with pytest.raises(hw.HaltwiseError, match="is as it was: It answers otherwise"):
        text_model.write(saved, refuse)
    assert files(saved) == before


def test_a_classifier_keeps_its_exact_test_through_saving(saved):
    assert hw.load(saved).record.limit.loss.ternary


def test_a_doubt_outlives_saving_and_another_tolerance(text_model, tmp_path):
    record = fitting.fresh(text_model).record.doubting("A class is harmed.")
    type(text_model)(text_model.model, record).save(tmp_path / "run")
    with pytest.warns(hw.HaltwiseWarning, match="A class is harmed"):
        again = hw.calibrate(hw.load(tmp_path / "run"), tolerance=0.3)
    assert "A class is harmed." in again.certificate.caveats


def test_a_failed_fit_leaves_the_earlier_model(saved, bert):
    before = files(saved)
    texts, _ = fitting.texts(150)
    with pytest.raises(hw.HaltwiseError, match="two classes"):
        hw.fit(bert, (texts, ["same"] * 150), out=saved, tolerance=0.1)
    assert files(saved) == before


def test_saving_again_keeps_the_user_s_own_files(text_model, saved):
    for name in ("training", "model-baseline", "haltwise-original"):
        (saved / name).mkdir()
        (saved / name / "mine.txt").touch()
    text_model.save(saved)
    assert len(list(saved.glob("*/mine.txt"))) == 3


def test_a_hugging_face_model_trained_since_it_was_loaded_must_be_passed_again(bert, tmp_path):
    model = transformers.AutoModel.from_pretrained(bert)
    assert open_model(model).state()["name"] == str(bert)
    model.embeddings.LayerNorm.bias.data += 0.1
    with pytest.warns(hw.HaltwiseWarning, match="Save them too"):
        hw.fit(model, fitting.texts(90), tolerance=0.05).save(tmp_path)
    with pytest.raises(hw.HaltwiseError, match="Pass it with"):
        hw.load(tmp_path)


def test_somebody_else_s_folder_is_refused(text_model, tmp_path):
    (tmp_path / "thesis.txt").write_text("years of work")
    with pytest.raises(hw.HaltwiseError, match="holds other files"):
        text_model.save(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.txt"]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: edit(path, lambda s: s.update(format=FORMAT + 1)), f"format {FORMAT + 1}.*Upgrade"),
        (lambda path: edit(path, lambda s: s.pop("blocks")), "damaged"),
        (lambda path: edit(path, lambda s: s.update(blocks=s["blocks"][1:])), "do not fit"),
        (lambda path: edit(path, lambda s: s["base"].update(name="os:abort")), "never imported"),
        (lambda path: edit(path, lambda s: s["base"].update(fingerprint="0")), "not those"),
        (lambda path: (path / "haltwise.json").write_text("{"), "damaged"),
        (tighten_the_tolerance, "changed"),
        (lambda path: (path / "haltwise.json").unlink(), "does not exist"),
        (lambda path: next(path.rglob("*.safetensors")).write_bytes(b"cut"), "weights.safetensors is missing or has"),
        (lambda path: next(path.rglob("tokenizer.json")).unlink(), "tokenizer.json is missing"),
    ],
)
def test_damage_is_refused_by_name(saved, damage, message):
    damage(saved)
    with pytest.raises(hw.HaltwiseError, match=message):
        hw.load(saved)


def test_the_user_s_own_model_must_be_given_and_be_the_same(parity_model, tmp_path):
    parity_model.save(tmp_path)
    with pytest.raises(hw.HaltwiseError, match="--model module:factory"):
        hw.load(tmp_path)
    with pytest.raises(hw.HaltwiseError, match="not those"):
        hw.load(tmp_path, model=fitting.Parity())

    class Rewritten(fitting.Parity):
        def forward(self, x):
            return -super().forward(x)

    rewritten = Rewritten()
    rewritten.load_state_dict(fitting.parity().state_dict())
    with pytest.raises(hw.HaltwiseError, match="other outputs"):
        hw.load(tmp_path, model=rewritten)


def test_a_hub_model_is_pinned_and_opens_offline(bert, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    cached = tmp_path / "models--tiny--bert" / "refs"
    cached.mkdir(parents=True)

    def publish(commit):
        (cached / "main").write_text(commit)
        absent = cached.parent / ".no_exist" / commit
        absent.mkdir(parents=True)
        for file in ("modules.json", "config_sentence_transformers.json", "sentence_bert_config.json"):
            (absent / file).touch()
        return shutil.copytree(bert, cached.parent / "snapshots" / commit)

    publish("a" * 40)
    fitted = hw.fit("tiny/bert", fitting.texts(90), tolerance=0.05)
    fitted.save(tmp_path / "run")
    transformers.AutoModel.from_config(transformers.AutoConfig.from_pretrained(bert)).save_pretrained(publish("b" * 40))
    torch.testing.assert_close(hw.load(tmp_path / "run").predict(TEXTS).output, fitted.predict(TEXTS).output)
