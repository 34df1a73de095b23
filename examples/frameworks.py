"""Use a fitted reranker in LangChain and in LlamaIndex: python examples/frameworks.py FOLDER

FOLDER comes from `haltwise fit` on queries. This also needs: pip install langchain-classic llama-index-core
"""

import sys

from langchain_classic.retrievers.document_compressors import CrossEncoderReranker
from langchain_core.documents import Document
from llama_index.core.postprocessor.types import BaseNodePostprocessor
from llama_index.core.schema import MetadataMode, NodeWithScore, TextNode

import haltwise as hw

encoder = hw.as_cross_encoder(hw.load(sys.argv[1]))
query = "Where was Ada born?"
texts = ["Ben was born in Lima.", "Ada has a job in Graz.", "Ada was born in Oslo."]

# LangChain takes the adapter as it is. Give `compressor` to a ContextualCompressionRetriever.
compressor = CrossEncoderReranker(model=encoder, top_n=2)
documents = compressor.compress_documents([Document(text) for text in texts], query)
print("LangChain:", [document.page_content for document in documents])


# LlamaIndex's SentenceTransformerRerank takes only a model's name, so this takes its place in `node_postprocessors`.
class Rerank(BaseNodePostprocessor):
    top_n: int

    def _postprocess_nodes(self, nodes, query_bundle=None):
        passages = [each.node.get_content(MetadataMode.EMBED) for each in nodes]
        hits = encoder.rank(query_bundle.query_str, passages, self.top_n)
        return [NodeWithScore(node=nodes[hit["corpus_id"]].node, score=hit["score"]) for hit in hits]


retrieved = [NodeWithScore(node=TextNode(text=text)) for text in texts]
nodes = Rerank(top_n=2).postprocess_nodes(retrieved, query_str=query)
print("LlamaIndex:", [node.text for node in nodes])
