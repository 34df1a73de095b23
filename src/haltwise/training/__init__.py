"""Per-sample losses, objectives and the trainer."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(__name__, ["diagnostics", "losses", "methods", "objectives"])
