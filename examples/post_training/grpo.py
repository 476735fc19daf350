"""GRPO: sample a group of answers to each question, and favour those whose reward is above their group's.

    torchrun --standalone --nproc-per-node 2 examples/post_training/grpo.py run --lora 8

Each batch of samples makes one update, so the ratio to the old policy is 1 and needs no clipping. There is no KL term.
"""

import torch
from training import Run, parser

import fpipe as fp


def policy_loss(log_probs, microbatch):
    return fp.Mean(-(log_probs * microbatch["fields"]["advantage"]).sum(), len(log_probs))


def main(argv=None):
    options = parser(__doc__, batch=4)
    options.add_argument("--group", type=int, default=8, help="answers to each question")
    args = options.parse_args(argv)
    with fp.connect() as world:
        run = Run(args, world, loss=policy_loss)

        def gradient(params, pairs, step):
            pairs = [pair for pair in pairs for _ in range(args.group)]
            answers = run.answers(params, pairs, key=step)
            rewards = torch.tensor(list(map(run.reward, pairs, answers))).view(-1, args.group)
            advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
            rows = [
                run.row(pair, answer) | {"advantage": advantage}
                for pair, answer, advantage in zip(pairs, answers, advantages.flatten().tolist(), strict=True)
            ]
            loss, grads = run.pipe.value_and_grad(params, run.pack(rows), key=step)
            return {"reward": rewards.mean(), "loss": loss}, grads

        run.train(gradient)


if __name__ == "__main__":
    main()
