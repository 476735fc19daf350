import os

import torch

os.environ["HF_HUB_OFFLINE"] = "1"  # The tests build their own models, and bitsandbytes would ask the hub on import.
torch.set_num_threads(1)
