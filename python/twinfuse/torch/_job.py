"""A region of a model as a hashable value: all of a call but its tensors."""

from typing import NamedTuple

import torch

from twinfuse._handles import Layer


class Input(NamedTuple):
    gradient: bool
    kept: bool  # Backward reads it.


class Output(NamedTuple):
    channels_last: bool
    kept: bool
    sources: int  # A bit for each input, then each parameter, that it depends on.


class Job(NamedTuple):
    """Its tensors are the inputs, x first, and then the parameters and statistics in the library's order."""

    label: str  # The path of its first module.
    channels: int  # Of x.
    nodes: str  # The network's text, as docs/networks.md has it.
    dtype: torch.dtype
    inputs: tuple[Input, ...]
    outputs: tuple[Output, ...]
    updated: tuple[int, ...]  # The positions of the running statistics that forward changes.
    convolutions: tuple[str, ...]  # Their paths.
    norms: tuple[str, ...]
    backward: bool
    frozen_bn_gradients: bool
    group: str | None  # The name of the process group whose ranks share their statistics.

    def layer(self) -> Layer:
        nodes = self.nodes if self.backward else self.nodes.replace(" mode=frozen", " mode=eval")
        return Layer(self.channels, nodes.split("; "))

    def without_backward(self) -> "Job":
        return self._replace(backward=False)
