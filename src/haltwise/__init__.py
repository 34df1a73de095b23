"""Let a network stop as soon as it knows the answer.

`__init__.pyi` lists the public names. They load on first use, so importing haltwise does not import torch.
"""

import os

import lazy_loader

# ONNX Runtime reads this when it is first imported. Later, its telemetry can be turned off only in part.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
# Likewise torch's OpenMP. At its default of 300,000 spins, one busy core makes training many times slower.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
