"""Supervised fine-tuning, of all weights or with LoRA.

torchrun --standalone --nproc-per-node 2 examples/post_training/sft.py run --lora 8
"""

from training import Run, parser

import fpipe as fp


def main(argv=None):
    args = parser(__doc__, batch=16).parse_args(argv)
    with fp.connect() as world:
        run = Run(args, world)

        def gradient(params, pairs, step):
            batch = run.pack([run.row(pair, sum(pair)) for pair in pairs])
            loss, grads = run.pipe.value_and_grad(params, batch, key=step)
            return {"loss": loss}, grads

        run.train(gradient)


if __name__ == "__main__":
    main()
