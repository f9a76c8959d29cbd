"""Tensor-parallel text generation: `torchrun --nproc-per-node 2 examples/generate.py`.

Each rank keeps a slice of every attention layer, every MLP and the output head, so a token takes
two allreduces a layer and one allgather. The tokens must equal those of the whole model.
"""

import argparse
import time
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import symcoll.torch  # noqa: F401  (torch 2.14 and later need no import)

MODEL = "distilbert/distilgpt2"


def own_slice(tensor: torch.Tensor, dim: int) -> torch.Tensor:
    return tensor.tensor_split(dist.get_world_size(), dim)[dist.get_rank()].contiguous()


def keep_columns(layer: Any, parts: int = 1) -> None:
    """Keeps this rank's outputs, of each of the `parts` that the layer computes side by side."""
    for name in ("weight", "bias"):
        slices = [own_slice(part, -1) for part in getattr(layer, name).chunk(parts, -1)]
        setattr(layer, name, nn.Parameter(torch.cat(slices, -1)))
    layer.nf = layer.bias.numel()


class SummedRows(nn.Module):
    """A layer of which this rank has some inputs. The ranks' products add up to its output."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.weight, self.bias = own_slice(layer.weight, 0), layer.bias

    def forward(self, inputs: torch.Tensor) -> Any:
        partial = inputs @ self.weight
        dist.all_reduce(partial)
        return partial + self.bias


class GatheredHead(nn.Module):
    """The output head, of which this rank has some of the vocabulary."""

    def __init__(self, weight: torch.Tensor) -> None:
        super().__init__()
        self.words = len(weight)
        self.weight = own_slice(
            nn.functional.pad(weight, (0, 0, 0, -self.words % dist.get_world_size())), 0
        )

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        own = self.weight @ hidden[0, -1]
        logits = [torch.empty_like(own) for _ in range(dist.get_world_size())]
        dist.all_gather(logits, own)
        return torch.cat(logits)[None, None, : self.words]


def shard(model: Any) -> None:
    ranks = dist.get_world_size()
    if model.config.n_head % ranks:
        raise SystemExit(f"{model.config.n_head} attention heads do not divide among {ranks} ranks")
    for block in model.transformer.h:
        keep_columns(block.attn.c_attn, parts=3)
        keep_columns(block.mlp.c_fc)
        block.attn.split_size //= ranks
        block.attn.num_heads //= ranks
        block.attn.c_proj = SummedRows(block.attn.c_proj)
        block.mlp.c_proj = SummedRows(block.mlp.c_proj)
    model.lm_head = GatheredHead(model.lm_head.weight)


def generate(model: Any, prompt: torch.Tensor, count: int) -> list[int]:
    tokens, cache = [], None
    for _ in range(count):
        step = model(prompt, past_key_values=cache, use_cache=True)
        prompt, cache = step.logits[:, -1:].argmax(-1), step.past_key_values
        tokens.append(int(prompt))
    return tokens


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="symcoll")
    parser.add_argument("--prompt", default="The lighthouse keeper opened the door and")
    parser.add_argument("--tokens", type=int, default=100)
    arguments = parser.parse_args()
    dist.init_process_group(arguments.backend)

    tokenizer: Any = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL).eval()
    prompt = tokenizer(arguments.prompt, return_tensors="pt").input_ids
    expected = generate(model, prompt, arguments.tokens)

    shard(model)
    dist.barrier()
    started = time.perf_counter()
    tokens = generate(model, prompt, arguments.tokens)
    rate = len(tokens) / (time.perf_counter() - started)
    assert tokens == expected, "the tokens differ from the whole model's"
    if dist.get_rank() == 0:
        print(arguments.prompt + tokenizer.decode(tokens).rstrip())
        print(f"{arguments.backend}: {rate:.1f} tokens/s, equal to the single-process model's")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
