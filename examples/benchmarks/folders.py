"""`lm.load` and `lm.save_pretrained` on two ranks, against `from_pretrained` and `save_pretrained` on one thread.

Both sides read from the page cache, and save over their previous folder. `from_pretrained` maps the file and leaves
the reading to the first forward, and `save_pretrained` does not sync. So each is timed with that work too.
"""

import argparse
import tempfile
from pathlib import Path

import torch
import transformers
from common import launch, race

import fpipe as fp
from fpipe import hf
from fpipe.checkpoint.files import sync

SMALL = {"hidden_size": 256, "intermediate_size": 688, "num_hidden_layers": 8, "num_attention_heads": 4}
SMALL |= {"num_key_value_heads": 4, "vocab_size": 4096}
MODELS = {
    "small": transformers.LlamaConfig(**SMALL),
    "deep": transformers.LlamaConfig(**SMALL | {"num_hidden_layers": 80}),
    "wide": transformers.LlamaConfig(**SMALL | {"hidden_size": 832, "intermediate_size": 2240}),
    "8-experts": transformers.MixtralConfig(**SMALL | {"intermediate_size": 128, "num_local_experts": 8}),
    "80-experts": transformers.MixtralConfig(**SMALL | {"intermediate_size": 128, "num_local_experts": 80}),
}


def measure(world, config, folder, seconds):
    is_first, model = world.process == 0, transformers.AutoModelForCausalLM.from_config(config)
    if is_first:
        model.save_pretrained(folder / "source")
    world.exchange(None)
    lm = hf.causal_lm(folder / "source")
    pipe = fp.Pipeline(lm.stages, fp.schedules.zbv(world.size, 8), world)
    params = lm.load(pipe)

    def from_pretrained(copied):
        loaded = type(model).from_pretrained(folder / "source")
        return [x.clone() for x in loaded.parameters() if copied and not x.untyped_storage().resizable()]

    def save_pretrained(synced):
        model.save_pretrained(folder / f"theirs-{synced}")
        for file in (folder / f"theirs-{synced}").iterdir() if synced else ():
            sync(file)

    runners = {
        "lm.load": lambda: lm.load(pipe),
        "from_pretrained": lambda: is_first and from_pretrained(False),
        "and read": lambda: is_first and from_pretrained(True),
        "lm.save_pretrained": lambda: lm.save_pretrained(pipe, params, folder / "ours"),
        "save_pretrained": lambda: is_first and save_pretrained(False),
        "and synced": lambda: is_first and save_pretrained(True),
    }
    return sum(x.nbytes for x in model.parameters()), race(runners, seconds, least=3, warm=1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(MODELS), help=f"default: {' '.join(MODELS)}")
    parser.add_argument("--seconds", type=float, default=3, help="for each model")
    args = parser.parse_args()
    launch(2)
    transformers.logging.disable_progress_bar()
    with fp.connect(device="cpu") as world, torch.no_grad():
        for name in args.names:
            with tempfile.TemporaryDirectory() as own:
                size, times = measure(world, MODELS[name], Path(world.exchange(own)[0]), args.seconds)
            if world.process == 0:
                print(f"{name}, {size / 1e6:.0f} MB:", ", ".join(f"{what} {x:.3f} s" for what, x in times.items()))
