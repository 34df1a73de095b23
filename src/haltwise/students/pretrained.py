"""The pretrained models that students start from: which revision is downloaded, and on what terms."""

ENGLISH = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
RERANKER = "cross-encoder/ms-marco-TinyBERT-L2-v2"
MOBILENET = "timm/mobilenetv3_large_100.ra_in1k"
DINOV2 = "facebook/dinov2-small"

REVISIONS = {
    ENGLISH: "1110a243fdf4706b3f48f1d95db1a4f5529b4d41",
    MULTILINGUAL: "e8f8c211226b894fcb81acc59f3b34ba3efd5f42",
    RERANKER: "81d1926f67cb8eee2c2be17ca9f793c7c3bd20cc",
    MOBILENET: "96f46a1c52932f27492dff66c72378eb99b443a7",
    DINOV2: "ed25f3a31f01632728cabb09d1542f84ab7b0056",
}
TERMS = dict.fromkeys(REVISIONS, "Apache 2.0") | {
    RERANKER: "Apache 2.0, but trained on MS MARCO, whose non-commercial terms may cover them",
    MOBILENET: "Apache 2.0, but trained on ImageNet, whose non-commercial terms may cover them",
}


def with_terms(name: str) -> str:
    """Name a pretrained model together with the licence of its weights."""
    return f"{name} ({TERMS.get(name, 'see its own licence')})"
