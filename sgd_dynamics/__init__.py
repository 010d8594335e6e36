"""What is SGD doing to your network? Shuffling, curvature and stability for PyTorch.

Names load on first use, so that `sgd-dynamics --help` does not wait for torch.
"""

import lazy_loader

__version__ = "0.1.0"

# The names are listed in __init__.pyi.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
