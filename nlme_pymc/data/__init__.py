"""Event records: reading, checking, and the bundled studies."""

import lazy_loader

__getattr__ = lazy_loader.attach(__name__, ["datasets"])[0]
