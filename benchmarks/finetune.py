"""The peak memory and the step time of fine-tuning distilgpt2 with AdamW on the CPU, in eager and with Sateen.

Each contender has a process of its own, whose peak resident memory counts everything: PyTorch, the weights, the
optimizer's state and the compiler. `sateen` compiles the model, which returns its logits. `sateen-loss` compiles a
function that returns only the loss, so that the logits are never all in memory.
"""

import argparse
import json
import resource
import subprocess
import sys
import time
from collections.abc import Callable

import torch
from transformers import AutoModelForCausalLM

CONTENDERS = ("eager", "sateen", "sateen-loss")


def train(contender: str, cli: argparse.Namespace) -> dict[str, float]:
    torch.manual_seed(0)
    torch.set_num_threads(cli.threads)
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train(not cli.no_dropout)
    # Without this, transformers logs a warning, at which Dynamo cuts the graph between the logits and the loss.
    model.loss_type = "ForCausalLM"
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
    run = torch.compile(model, backend="sateen") if contender == "sateen" else model

    def loss_of(tokens: torch.Tensor) -> torch.Tensor:
        return run(tokens, labels=tokens, use_cache=False).loss

    forward: Callable[[torch.Tensor], torch.Tensor] = loss_of
    if contender == "sateen-loss":
        forward = torch.compile(loss_of, backend="sateen")
    update = optimizer.step if contender == "eager" else torch.compile(optimizer.step, backend="sateen")
    seconds = []
    for tokens in torch.randint(50257, (cli.steps, cli.batch, cli.length)):
        start = time.perf_counter()
        loss = forward(tokens)
        loss.backward()
        update()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - start)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
    return {"bytes": peak, "seconds": min(seconds[1:]), "loss": loss.item()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=CONTENDERS, help="run this one here, and print its figures as JSON")
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--length", type=int, default=512)
    parser.add_argument("--steps", type=int, default=3, help="of which the first is not timed")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--no-dropout", action="store_true", help="makes the losses comparable")
    cli = parser.parse_args()
    if cli.steps < 2:
        parser.error("--steps must be at least 2")
    if cli.only:
        print(json.dumps(train(cli.only, cli)))
        return
    rows = {}
    for contender in CONTENDERS:
        printed = subprocess.check_output([sys.executable, *sys.argv, "--only", contender])
        row = rows[contender] = json.loads(printed.splitlines()[-1])
        memory, duration = (row[name] / rows["eager"][name] for name in ("bytes", "seconds"))
        print(
            f"{contender}: {row['bytes'] / 1e9:.2f} GB ({memory:.2f} of eager's), "
            f"{row['seconds']:.1f} s a step ({duration:.2f}), loss {row['loss']:.4f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
