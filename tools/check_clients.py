"""Rerank through other libraries' clients, against a server of this script's own: python check_clients.py PYTHON

PYTHON has haltwise with its dev extra. `make test-clients` installs the clients, which are too large for that.
"""

import os
import socket
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

# LiteLLM would fetch its list of prices when it is imported.
os.environ |= {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "no_proxy": "*", "NO_PROXY": "*"}
sys.path.append(str(Path(__file__).parents[1] / "tests"))

import cohere
import httpx
import huggingface_hub
import litellm
import numpy as np
from langchain_cohere import CohereRerank as LangChainRerank
from langchain_core.documents import Document
from llama_index.core.schema import NodeWithScore, TextNode
from llama_index.postprocessor.cohere_rerank import CohereRerank
from llama_index.postprocessor.jinaai_rerank import JinaRerank
from llama_index.postprocessor.tei_rerank import TextEmbeddingInference
from servers import serving

FIT = """
import pathlib, sys
import haltwise, listing
folder = pathlib.Path(sys.argv[1])
model = listing.save_reranker(folder / "model")
haltwise.fit(model, listing.queries(120), tolerance=0.2, top_k=3, runtime="torch", student="none").save(folder / "run")
"""
QUERY, DOCUMENTS = "my card is lost", ["hello thanks", "the pin", "loan rate debt", "a card lost"]
KEY = "secret"
TOP = 3
PROVIDERS = ("cohere", "jina_ai", "hosted_vllm", "infinity", "huggingface", "azure_ai")


def cohere_v1(url):
    client = cohere.Client(KEY, base_url=url)
    found = client.rerank(query=QUERY, documents=DOCUMENTS, top_n=TOP, return_documents=True)
    return [(each.document.text, each.relevance_score) for each in found.results]


def cohere_v2(url):
    client = cohere.ClientV2(KEY, base_url=url)
    found = client.rerank(model="any", query=QUERY, documents=DOCUMENTS, top_n=TOP, max_tokens_per_doc=4096)
    return [(DOCUMENTS[each.index], each.relevance_score) for each in found.results]


def with_litellm(provider, url):
    options = {"top_n": TOP, "return_documents": True, "api_base": url, "api_key": KEY}
    found = litellm.rerank(model=f"{provider}/any", query=QUERY, documents=DOCUMENTS, **options)
    return [(DOCUMENTS[each["index"]], each["relevance_score"]) for each in found.results[:TOP]]


def langchain(url):
    reranker = LangChainRerank(model="any", cohere_api_key=KEY, base_url=url, top_n=TOP)
    found = reranker.compress_documents(list(map(Document, DOCUMENTS)), QUERY)
    return [(each.page_content, each.metadata["relevance_score"]) for each in found]


def llama_index(kind, url, route="", **options):
    nodes = [NodeWithScore(node=TextNode(text=text)) for text in DOCUMENTS]
    found = kind(base_url=url + route, top_n=TOP, **options).postprocess_nodes(nodes, query_str=QUERY)
    return [(each.text, each.score) for each in found]


def tei(route, url):
    body = {"query": QUERY, "texts": DOCUMENTS}
    found = httpx.post(url + route, json=body, headers={"Authorization": f"Bearer {KEY}"}).json()
    return [(DOCUMENTS[each["index"]], each["score"]) for each in found[:TOP]]


CLIENTS = {
    "cohere.Client": cohere_v1,
    "cohere.ClientV2": cohere_v2,
    **{f"LiteLLM, {provider}": partial(with_litellm, provider) for provider in PROVIDERS},
    "LangChain, CohereRerank": langchain,
    "LlamaIndex, CohereRerank": partial(llama_index, CohereRerank, api_key=KEY),
    "LlamaIndex, JinaRerank": partial(llama_index, JinaRerank, route="/v1", api_key=KEY),
    "LlamaIndex, TextEmbeddingInference": partial(llama_index, TextEmbeddingInference, auth_token=f"Bearer {KEY}"),
    **{f"POST {route}": partial(tei, route) for route in ("/", "/invocations")},
}


def check(url):
    texts, scores = zip(*tei("/rerank", url), strict=True)
    assert list(texts) != DOCUMENTS[:TOP], "A client that reorders nothing would pass."
    for name, client in CLIENTS.items():
        print(name, flush=True)
        found = client(url)
        assert tuple(text for text, _ in found) == texts, found
        np.testing.assert_allclose([score for _, score in found], scores, rtol=1e-5)
    try:
        huggingface_hub.InferenceClient(f"{url}/embed", token=KEY).feature_extraction(QUERY)
    except huggingface_hub.errors.HfHubHTTPError as error:
        refusal = str(error)
    assert "neither embeddings nor tokens" in refusal, refusal
    assert httpx.get(f"{url}/ping").status_code == 200
    print("The clients work.")


def main(python, folder):
    subprocess.run([python, "-c", FIT, folder], cwd=Path(__file__).parents[1] / "tests", check=True)
    resolve = socket.getaddrinfo

    def only_loopback(host, *arguments, **options):
        """Fail a client that ignores its base URL, before it sends anything to its maker."""
        if host != "127.0.0.1":
            raise OSError(f"Expected 127.0.0.1, but a client asked for {host}.")
        return resolve(host, *arguments, **options)

    socket.getaddrinfo = only_loopback
    with serving(folder / "run", "--api-key", KEY, python=python) as server:
        check(server.url)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]).absolute(), Path(scratch))
