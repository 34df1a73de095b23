"""The docs' examples run, on tiny stand-ins for the files and the variables that they name."""

import json
import re
import runpy
import shlex
import shutil
from pathlib import Path

import fitting
import listing
import nli
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from photos import haltwise
from PIL import Image
from torch import nn

import haltwise as hw
from haltwise import api
from haltwise.selection.shortlist import Shortlist
from haltwise.students.pretrained import ENGLISH, MULTILINGUAL

pytestmark = pytest.mark.filterwarnings("ignore::haltwise.HaltwiseWarning")
ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(r"```(python|bash)\n(.*?)```", re.DOTALL)
MINILM = "sentence-transformers/all-MiniLM-L12-v2"
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
#: Added to a `fit` of these models, to keep it short.
QUICK = {
    "vamp": {"epochs": 0.1, "steps": 6},
    "denoiser": {"epochs": 0.004},
    "fewshot": {"epochs": 0.01, "steps": 2, "image_size": 16},
    "nin": {"epochs": 1, "image_size": 8},
}


@pytest.fixture(scope="module")
def text_files(bert, tmp_path_factory):
    """A folder with two text models, their data, and `run`. Each load and export traces one, so they have one layer."""
    folder = tmp_path_factory.mktemp("texts")
    model = shutil.copytree(bert, tmp_path_factory.mktemp("model"), dirs_exist_ok=True)
    transformers.BertModel.from_pretrained(bert, num_hidden_layers=1).save_pretrained(model)
    shutil.copytree(model, folder / MINILM)
    fitting.save_bert(folder / SST2, transformers.BertForSequenceClassification, num_hidden_layers=1)
    fitting.write_texts(folder / "train.csv", 500)
    fitting.write_texts(folder / "test.csv", 100, seed=1)
    (folder / "logs.txt").write_text("\n".join(fitting.texts(100, seed=2)[0]))
    fitted = hw.fit(model, fitting.texts(300), tolerance=0.05)
    fitting.with_exits(fitted, fitting.texts(60, seed=1)[0]).save(folder / "run")
    return folder


def quick_fit(model, data, **options):
    return api.fit(model, data, **options | QUICK.get(model, {}))


def quick_flags(arguments):
    options = QUICK.get(arguments[1], {}) if arguments[0] == "fit" else {}
    return [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]


def classes_of_images(folder, names, each):
    chance = np.random.default_rng(len(folder))
    for name in names:
        Path(folder, str(name)).mkdir(parents=True)
        pattern = chance.integers(0, 200, (4, 4, 3)).repeat(8, 0).repeat(8, 1)
        for number in range(each):
            pixels = (pattern + chance.integers(0, 55, pattern.shape)).astype(np.uint8)
            Image.fromarray(pixels).save(Path(folder, str(name), f"{number}.png"))


def for_classifiers(request):
    shutil.copytree(request.getfixturevalue("text_files"), Path(), dirs_exist_ok=True)
    Image.new("L", (20, 20)).save("noisy.png")
    net = nn.Sequential(*(nn.Sequential(nn.Linear(2, 2), nn.Tanh()) for _ in range(3)), nn.Linear(2, 2))
    inputs, labels = fitting.parity_data(300)
    return {
        "model": net,
        "inputs": inputs,
        "labels": labels,
        "x": inputs[:4],
        "staged": hw.attach(net, inputs[:4]),
        "calibration_batches": [(inputs, labels)],
        "loss": hw.losses.cross_entropy,
    }


def for_calibrating(request):
    """A tiny model's exits save next to nothing by the clock, so a budget gets the cheapest rule."""
    within = Shortlist.safest_within
    request.getfixturevalue("monkeypatch").setattr(
        Shortlist, "safest_within", lambda rules, _: within(rules, min(each.cost for each in rules.candidates))
    )
    return for_classifiers(request)


def for_scores(request):
    shutil.copytree(request.getfixturevalue("text_files") / MINILM, MINILM)
    texts, _ = fitting.texts(90)
    rows = [f"{text},{texts[0]},{len(text) / 10}" for text in texts]
    Path("pairs.csv").write_text("\n".join(["sentence1,sentence2,score", *rows]))
    return {}


def for_lists(request):
    listing.save_reranker("cross-encoder/ms-marco-MiniLM-L6-v2", num_hidden_layers=1)
    listing.save_tagger("dslim/bert-base-NER")
    fitting.save_bert(MINILM, num_hidden_layers=1)
    Path("queries.jsonl").write_text("\n".join(map(json.dumps, listing.queries(60))))
    Path("logs.txt").write_text("\n".join(fitting.texts(90)[0]))
    rows = [f"{text},{'|'.join(labels)}" for text, labels in zip(*listing.label_sets(90), strict=True)]
    Path("tickets.csv").write_text("\n".join(["text,labels", *rows]))
    return {}


def for_zero_shot(request):
    nli.save_nli("cross-encoder/nli-MiniLM2-L6-H768", "roberta")
    Path("logs.txt").write_text("\n".join(fitting.texts(90)[0]))
    return {}


def for_functions(request):
    for_classifiers(request)
    for name in (ENGLISH, MULTILINGUAL):
        shutil.copytree(MINILM, name)
    Path("logs.csv").write_text(Path("test.csv").read_text().replace("category", "answer"))
    Path("my_module.py").write_text("def ask(texts): return ['pin' in text for text in texts]")
    return {"my_llm": lambda text: "cards" if "pin" in text else "other"}


def for_training(request):
    net = nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Conv2d(4, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(64, 10))
    x = torch.randn(32, 1, 8, 8)
    y = torch.arange(32) % 10
    data = (x, y)
    return {
        "net": net,
        "model": hw.attach(net, x),
        "example": x,
        "x": x,
        "y": y,
        "data": data,
        "dataset": data,
        "batches": [data],
        "inputs": x,
        "beta": 1.0,
        "loss": hw.losses.cross_entropy,
        "recipe": hw.Recipe(steps=2),
        "F": F,
        "CosineAnnealingLR": torch.optim.lr_scheduler.CosineAnnealingLR,
        "validation_error": lambda: float(F.cross_entropy(net(x), y)),
    }


def for_signals(request):
    chance = np.random.default_rng(0)
    matrix = chance.normal(size=(20, 30))
    x = chance.normal(size=(150, 30)) * (chance.random((150, 30)) < 0.1)
    for name in ("problem", "test"):
        np.savez(name, A=matrix, x=x, b=x @ matrix.T)
    np.savez("signals", A=matrix, x=x)
    np.save("b", x @ matrix.T)
    return {"A": matrix, "x": x, "b": x @ matrix.T}


def for_photos(request):
    classes_of_images("photos", range(3), 2)
    classes_of_images("test", range(2), 1)
    shutil.copy("photos/0/0.png", "noisy.png")
    return {"image": Image.open("noisy.png"), "batch": torch.rand(2, 3, 20, 20)}


def for_classes(request):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 8, "image_size": 16}
    for part in (transformers.Dinov2Model(transformers.Dinov2Config(**sizes)), transformers.BitImageProcessor()):
        part.save_pretrained("facebook/dinov2-small")
    for folder, names, each in [("characters", 6, 3), ("photos", 6, 10), ("other_classes", 20, 2)]:
        classes_of_images(folder, range(names), each)
    for folder in ("examples", "queries"):
        classes_of_images(folder, ("cat", "dog"), 2)
    cats, dogs = (list(Path("examples", name).iterdir()) for name in ("cat", "dog"))
    return {"queries": cats, "cats": cats, "dogs": dogs}


#: Any other page is `for_classifiers`.
SETTINGS = {
    **dict.fromkeys(["architecture", "attach", "deep-supervision", "learning-to-stop", "trainer"], for_training),
    **dict.fromkeys(["few-shot", "recognition"], for_classes),
    **dict.fromkeys(["entities", "multi-label", "ranking"], for_lists),
    "calibrate": for_calibrating,
    "functions": for_functions,
    "scores": for_scores,
    "zero-shot": for_zero_shot,
    "sparse": for_signals,
    "denoising": for_photos,
}


def examples(page):
    """Python blocks, and the arguments of each `haltwise` command but `serve`, which runs until it is stopped."""
    for language, code in BLOCK.findall(page.read_text(encoding="utf-8")):
        if language == "python":
            yield code
            continue
        for line in code.splitlines():
            words = shlex.split(line, comments=True)
            if words[:1] == ["haltwise"] and words[1] != "serve":
                yield words[1:]


@pytest.mark.parametrize("page", [page for page in PAGES if any(examples(page))], ids=lambda page: page.stem)
def test_the_examples_run(page, request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(hw, "fit", quick_fit)
    torch.manual_seed(0)
    names = {"hw": hw, "torch": torch, **SETTINGS.get(page.stem, for_classifiers)(request)}
    for example in examples(page):
        if isinstance(example, str):
            exec(example, names)
        else:
            done = haltwise(*example, *quick_flags(example))
            assert done.exit_code == 0, (example, done.stderr)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], path


def test_the_api_page_names_everything_public():
    assert set(re.findall(r"`hw\.(\w+)", (ROOT / "docs/api.md").read_text(encoding="utf-8"))) == set(hw.__all__)


def test_the_figures_are_those_of_the_results():
    tool = runpy.run_path(str(ROOT / "tools/results_page.py"))
    pages = [page.read_text(encoding="utf-8") for page in tool["PAGES"]]
    assert list(map(tool["filled"], pages)) == pages
    experiments = {path.stem for path in ROOT.glob("results/*.json") if "haltwise reproduce" in path.read_text()}
    assert {block[1] for block in tool["BLOCK"].findall("".join(pages))} == experiments | {"speed"}
