"""Python imports this as it starts, so that scripts run on the stand-in unchanged, under torchrun too."""

import os

if not os.environ.get("STANDIN_DRY"):
    import standin_kernels

    LIBRARY = standin_kernels.install()
