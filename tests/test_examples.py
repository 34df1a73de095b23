import runpy
import sys
from pathlib import Path

import listing
import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


def figures(name, capsys):
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    return {label: float(value) for label, value in (line.split(": ") for line in capsys.readouterr().out.splitlines())}


def test_own_loop(capsys):
    assert figures("own_loop.py", capsys)["accuracy"] > 0.9


def test_regression(capsys):
    printed = figures("regression.py", capsys)
    assert printed["error with exits"] < printed["error at full depth"] + 0.01 < 0.02
    assert printed["cost"] < 0.6


def test_segmentation(capsys):
    printed = figures("segmentation.py", capsys)
    assert printed["overlap at exit 2"] > max(0.75, printed["overlap at exit 0"])


@pytest.mark.filterwarnings("ignore::haltwise.HaltwiseWarning")
def test_the_examples_for_other_outputs(bert, tmp_path, capsys, monkeypatch):
    def printed(name, model):
        monkeypatch.setattr(sys, "argv", [name, str(model)])
        return figures(name, capsys)

    probabilities = printed("multi_label.py", bert)
    assert min(probabilities["cards"], probabilities["loans"]) > probabilities["access"]
    assert len(printed("ranking.py", listing.save_reranker(tmp_path / "reranker"))) == 3
    assert printed("entities.py", listing.save_tagger(tmp_path / "tagger")).keys() >= {"speed-up", "entities"}


def test_langchain_and_llama_index_take_a_reranker(reranker, tmp_path, capsys, monkeypatch):
    pytest.importorskip("langchain_classic")
    pytest.importorskip("llama_index.core")
    reranker.save(tmp_path / "run")
    monkeypatch.setattr(sys, "argv", ["frameworks.py", str(tmp_path / "run")])
    names = runpy.run_path(str(EXAMPLES / "frameworks.py"))
    best = [hit["text"] for hit in reranker.rank(names["query"], names["texts"], 2, return_documents=True)]
    assert capsys.readouterr().out.splitlines() == [f"LangChain: {best}", f"LlamaIndex: {best}"]
