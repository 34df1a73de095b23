"""A file on the hub is absent only if the hub, or its cache, says so."""

import json
import shutil
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer

import fitting
import huggingface_hub
import pytest
import torch
import transformers

import haltwise as hw
from haltwise.data.samples import Samples
from haltwise.models.backbone import open_feed
from haltwise.models.checkpoints import Checkpoint
from haltwise.models.declared import Declared
from haltwise.models.sources import open_model, restore_source

COMMIT = "a" * 40
NAME = "tiny/model"
LIMIT = "sentence_bert_config.json"


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """The repository's folder in a cache of its own, offline."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    repository = tmp_path / "models--tiny--model"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs" / "main").write_text(COMMIT)
    return repository


def mark_absent(cache, *files):
    (cache / ".no_exist" / COMMIT).mkdir(parents=True, exist_ok=True)
    for file in files:
        (cache / ".no_exist" / COMMIT / file).touch()


def limit():
    return open_feed(open_model(NAME), Samples("text", ["a"]), None, None, torch.device("cpu")).preprocessor.max_length


def test_offline_a_length_limit_is_followed_or_asked_for(cache, bert):
    snapshot = shutil.copytree(bert, cache / "snapshots" / COMMIT)
    mark_absent(cache, "modules.json", "config_sentence_transformers.json")
    with pytest.raises(hw.HaltwiseError, match=f"Could not fetch {LIMIT} of {NAME}"):
        limit()
    assert restore_source(open_model(NAME).state()).revision == COMMIT
    (snapshot / LIMIT).write_text('{"max_seq_length": 8}')
    assert limit() == 8
    (snapshot / LIMIT).unlink()
    mark_absent(cache, LIMIT)
    assert limit() == 24


def test_offline_a_classifier_is_as_transformers_cached_it(cache):
    fitting.save_bert(cache / "snapshots" / COMMIT, transformers.BertForSequenceClassification)
    assert Declared.by(NAME).architecture == "BertForSequenceClassification"
    assert limit() == 24


@pytest.mark.skipif(not hasattr(huggingface_hub, "get_cached_repo_tree"), reason="this client keeps no list of files")
def test_the_cached_list_of_files_says_which_are_absent(cache, bert):
    shutil.copytree(bert, cache / "snapshots" / COMMIT)
    (cache / "trees").mkdir()
    files = {"modules.json": {"size": 1, "blob_id": "b" * 40}}
    (cache / "trees" / f"{COMMIT}.json").write_text(json.dumps({"format_version": 1, "files": files}))
    assert Checkpoint(NAME).read(LIMIT) == {}
    with pytest.raises(hw.HaltwiseError, match=r"Could not fetch modules\.json"):
        Checkpoint(NAME).read("modules.json", assume_absent=True)


def test_only_a_404_from_the_server_means_that_there_is_no_file(cache, bert, monkeypatch):
    class Mirror(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_error(403 if LIMIT in self.path else 404)

        do_GET = do_HEAD

    shutil.copytree(bert, cache / "snapshots" / COMMIT)
    with HTTPServer(("127.0.0.1", 0), Mirror) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        for function in ("hf_hub_download", "snapshot_download"):
            monkeypatch.setattr(
                huggingface_hub, function, partial(getattr(huggingface_hub, function), endpoint=endpoint)
            )
        try:
            assert Checkpoint(NAME).read("config_sentence_transformers.json") == {}
            with pytest.raises(hw.HaltwiseError, match=f"Could not fetch {LIMIT}"):
                Checkpoint(NAME).read(LIMIT)
        finally:
            server.shutdown()


def test_offline_an_image_backbone_needs_no_files_of_sentence_transformers(cache):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4, 4], depths=[1, 1])
    transformers.ResNetModel(config).save_pretrained(cache / "snapshots" / COMMIT)
    assert Declared.by(NAME).architecture == "ResNetModel"
    assert open_model(NAME).sentence.modules == ()
