"""Direct preference optimisation: the right sum is preferred to one that is too large by 1.

torchrun --standalone --nproc-per-node 2 examples/post_training/dpo.py run --lora 8
"""

import torch
import torch.nn.functional as F
from training import TRAINING, Run, parser

import fpipe as fp
from fpipe import hf


def main(argv=None):
    options = parser(__doc__, batch=8)
    options.add_argument("--beta", type=float, default=0.1)
    args = options.parse_args(argv)
    with fp.connect() as world:
        run = Run(args, world, loss=hf.log_probs)

        def margins(params, pairs):
            """For each question, the log-probability of the right answer less that of the wrong one."""
            batch = run.pack([run.row(pair, sum(pair) + error) for pair in pairs for error in (0, 1)])
            scores = torch.stack([row.sum() for row in batch.unpack(run.pipe(params, batch))])
            return scores[0::2] - scores[1::2]

        # The reference is the model before any training. It is scored once, so no copy of it is held.
        reference = dict(zip(TRAINING, margins(run.params, TRAINING), strict=True))

        def gradient(params, pairs, step):
            leaves = fp.tree.map(lambda x: x.detach().requires_grad_(x.is_floating_point()), params)
            gains = margins(leaves, pairs) - torch.stack([reference[pair] for pair in pairs])
            loss = -F.logsigmoid(args.beta * gains).mean()
            loss.backward()
            return {"loss": loss.item()}, fp.tree.map(lambda x: x.grad, leaves)  # None for the frozen ones

        run.train(gradient)


if __name__ == "__main__":
    main()
