"""`symcoll.ops` as torch custom ops.

Declaring what an op mutates orders it among the reads and writes of that tensor. A put and the
signal after it share no tensor, so every op also mutates one token, which chains them all.
"""

import inspect
from typing import Any

import torch

from symcoll import ops

_MUTATED = {
    "put_mem": ["target"],
    "get_mem": ["target"],
    "signal_op": ["signal"],
    "put_mem_signal": ["target", "signal"],
    "signal_wait_until": ["depend_target", "signal"],
}

_token = torch.zeros(1)


def _register(name: str, mutated: list[str]) -> None:
    function = getattr(ops, name)
    parameters = [*inspect.signature(function).parameters, "token"]
    mutated = [*mutated, "token"]
    typed = [
        f"Tensor(a{at}!) {each}" if each in mutated else f"Tensor {each}"
        for at, each in enumerate(parameters)
    ]

    def run(*arguments: torch.Tensor) -> None:
        function(*arguments[:-1])

    schema = f"({', '.join(typed)}) -> ()"
    torch.library.custom_op(f"symcoll::{name}", run, mutates_args=mutated, schema=schema)


for _name, _mutated in _MUTATED.items():
    _register(_name, _mutated)


def call(name: str, *arguments: Any) -> None:
    """Calls the custom op, with its numbers as tensors."""
    getattr(torch.ops.symcoll, name)(*[torch.as_tensor(each) for each in arguments], _token)
