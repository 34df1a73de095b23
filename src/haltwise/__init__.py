"""Let a network stop as soon as it knows the answer.

`__init__.pyi` lists the public names. They load on first use, so importing haltwise does not import torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
