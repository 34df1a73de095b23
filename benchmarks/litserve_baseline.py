"""The original model behind LitServe, for serving.py: python litserve_baseline.py MODEL FILE [BATCH WAIT PORT]

With a FILE alone, it writes the model there in int8, by ONNX Runtime's own tools. A FILE of "none" serves it eagerly.
"""

import sys
from itertools import accumulate, pairwise

import litserve
import numpy as np
import onnx
import onnxruntime
import torch
import transformers
from plain_onnx import plain


class Logits(torch.nn.Module):
    def __init__(self, name):
        super().__init__()
        self.model = transformers.AutoModelForSequenceClassification.from_pretrained(name).eval()

    def forward(self, **inputs):
        return self.model(**inputs).logits


class Original(litserve.LitAPI):
    """A request is a text, or a query with its texts. A batch's rows are sorted by length, and run 32 at a time."""

    def __init__(self, name, file, **batching):
        super().__init__(**batching)
        self.name = name
        self.file = file

    def setup(self, device):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(self.name)
        self.model = Logits(self.name) if self.file == "none" else onnxruntime.InferenceSession(self.file)

    def decode_request(self, request):
        return [request["inputs"]] if "inputs" in request else [(request["query"], text) for text in request["texts"]]

    def batch(self, inputs):
        return inputs

    def predict(self, requests):
        is_batch = self.max_batch_size > 1
        requests = requests if is_batch else [requests]
        rows = [row for request in requests for row in request]
        order = np.argsort([len(str(row)) for row in rows])
        parts = [self._logits([rows[at] for at in order[start : start + 32]]) for start in range(0, len(rows), 32)]
        logits = np.concatenate(parts)[order.argsort()]
        answers = [logits[start:end].tolist() for start, end in pairwise([0, *accumulate(map(len, requests))])]
        return answers if is_batch else answers[0]

    def _logits(self, rows):
        if self.file == "none":
            with torch.inference_mode():
                return self.model(**self.tokenizer(rows, padding=True, truncation=True, return_tensors="pt")).numpy()
        tokens = self.tokenizer(rows, padding=True, truncation=True, return_tensors="np")
        return self.model.run(None, {each.name: tokens[each.name] for each in self.model.get_inputs()})[0]


def main(name, file, *serving):
    if not serving:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        example = dict(tokenizer(["a", "a b c"], ["d", "e"], padding=True, return_tensors="pt"))
        onnx.save(plain(Logits(name), example, [example]), file)
        return
    size, wait, port = serving
    api = Original(name, file, max_batch_size=int(size), batch_timeout=float(wait))
    server = litserve.LitServer(api, accelerator="cpu", timeout=False)
    server.run(host="127.0.0.1", port=int(port), log_level="error", generate_client_file=False)


if __name__ == "__main__":
    main(*sys.argv[1:])
