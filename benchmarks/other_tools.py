"""What speed.py's rivals are made with, besides ONNX Runtime: pip install openvino nncf scikit-learn"""

import warnings
from functools import partial

import numpy as np
import torch
from plain_onnx import Positional
from scipy.special import expit
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.multiclass import OneVsRestClassifier

from haltwise.inference.streams import FEWEST_ROWS


def write_openvino(module, batches, path):
    """`module`, which takes a batch as keywords, in int8 by NNCF with scales from `batches`."""
    import nncf
    import openvino

    example = tuple(batches[0].values())
    shapes = [[-1, *([-1] if value.ndim == 2 else value.shape[1:])] for value in example]
    with warnings.catch_warnings(action="ignore"):
        model = openvino.convert_model(Positional(module, list(batches[0])).eval(), example_input=example, input=shapes)
    arrays = nncf.Dataset([[value.numpy() for value in batch.values()] for batch in batches])
    is_transformer = any(isinstance(each, torch.nn.LayerNorm) for each in module.modules())
    kind = nncf.ModelType.TRANSFORMER if is_transformer else None
    openvino.save_model(nncf.quantize(model, arrays, model_type=kind), path, compress_to_fp16=False)


def open_openvino(path):
    """Make a function from a batch to a list of tensors. As in haltwise, each thread gets a part of a large batch."""
    import openvino

    threads = torch.get_num_threads()

    def requests(streams):
        model = openvino.compile_model(path, "CPU", {"NUM_STREAMS": streams, "INFERENCE_NUM_THREADS": threads})
        return [model.create_infer_request() for _ in range(streams)]

    whole, parts = requests(1), requests(threads)

    def run(batch):
        values = [value.numpy() for value in batch.values()]
        used = parts if len(values[0]) >= FEWEST_ROWS * threads else whole
        if len(used) == 1:
            return [torch.from_numpy(each) for each in used[0].infer(values).values()]
        for request, *own in zip(used, *(np.array_split(each, len(used)) for each in values), strict=True):
            request.start_async(own)
        for request in used:
            request.wait()
        return [torch.from_numpy(np.concatenate([request.get_output_tensor().data for request in used]))]

    return run


def tf_idf(texts, targets):
    """For each strength of penalty, a function from texts to probabilities."""
    words = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True).fit(texts)
    for strength in (1, 10, 100):
        linear = OneVsRestClassifier(LogisticRegression(C=strength, solver="liblinear"))
        linear.fit(words.transform(texts), targets)
        # One product, since scikit-learn would take a call for each class.
        weights = np.ascontiguousarray(np.concatenate([each.coef_ for each in linear.estimators_]).T)
        yield partial(_probabilities, words, weights, np.concatenate([each.intercept_ for each in linear.estimators_]))


def _probabilities(words, weights, bias, texts):
    scores = expit(words.transform(texts) @ weights + bias)
    return scores if len(bias) > 1 else np.hstack([1 - scores, scores])
