"""Times one case's training step in JAX, compiled as one program that updates its state in place.

Prints one JSON object. The network is torchvision's, and has its names.
"""

import argparse
import json
import math
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import asdict
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from cases import (
    CASES,
    LARGEST_SMALL_IMAGE,
    LEARNING_RATE,
    MOMENTUM,
    RUNS,
    WEIGHT_DECAY,
    Case,
    Measurement,
    steps_per_run,
)

DEPTHS = {"resnet18": (2, 2, 2, 2), "resnet50": (3, 4, 6, 3)}
WIDTH = 64
EXPANSION = 4
BN_EPS = 1e-5
BN_MOMENTUM = 0.1
DTYPES = {"f16": jnp.float16, "bf16": jnp.bfloat16, "f32": jnp.float32}

Tensors = dict[str, jax.Array]
# Gives a tensor by its name and shape.
Source = Callable[[str, tuple[int, ...]], jax.Array]


class State(NamedTuple):
    """All in f32."""

    parameters: Tensors
    velocities: Tensors
    running: Tensors


class Network:
    """One forward pass in training mode. Activations are NHWC and weights KRSC, as cuDNN wants them."""

    def __init__(self, case: Case, source: Source) -> None:
        self.case = case
        self.source = source
        self.running: Tensors = {}

    def batch_norm(self, x: jax.Array, name: str) -> jax.Array:
        shape = x.shape[-1:]
        count = math.prod(x.shape[:-1])
        wide = x.astype(jnp.float32)
        # Raw sums take one pass over x, and are Flax's default too.
        mean = wide.mean((0, 1, 2))
        variance = jnp.maximum(jnp.square(wide).mean((0, 1, 2)) - jnp.square(mean), 0)
        for key, value in (("running_mean", mean), ("running_var", variance * (count / (count - 1)))):
            old = self.source(f"{name}.{key}", shape)
            self.running[f"{name}.{key}"] = old + BN_MOMENTUM * (value - old)
        scale = self.source(f"{name}.weight", shape) * jax.lax.rsqrt(variance + BN_EPS)
        return ((x - mean) * scale + self.source(f"{name}.bias", shape)).astype(x.dtype)

    def conv_bn(self, x: jax.Array, conv: str, norm: str, k: int, r: int, stride: int = 1) -> jax.Array:
        weight = self.source(f"{conv}.weight", (k, r, r, x.shape[-1])).astype(x.dtype)
        y = jax.lax.conv_general_dilated(
            x, weight, (stride, stride), [(r // 2, r // 2)] * 2, dimension_numbers=("NHWC", "OHWI", "NHWC")
        )
        return self.batch_norm(y, norm)

    def block(self, x: jax.Array, name: str, width: int, stride: int) -> jax.Array:
        if self.case.model == "resnet50":
            convolutions = [(width, 1, 1), (width, 3, stride), (EXPANSION * width, 1, 1)]
        else:
            convolutions = [(width, 3, stride), (width, 3, 1)]
        y = x
        for i, sizes in enumerate(convolutions, start=1):
            y = self.conv_bn(y if i == 1 else jax.nn.relu(y), f"{name}.conv{i}", f"{name}.bn{i}", *sizes)
        if stride != 1 or y.shape != x.shape:
            x = self.conv_bn(x, f"{name}.downsample.0", f"{name}.downsample.1", y.shape[-1], 1, stride)
        return jax.nn.relu(y + x)

    def logits(self, x: jax.Array) -> jax.Array:
        if self.case.image_size <= LARGEST_SMALL_IMAGE:
            x = jax.nn.relu(self.conv_bn(x, "conv1", "bn1", WIDTH, 3))
        else:
            x = jax.nn.relu(self.conv_bn(x, "conv1", "bn1", WIDTH, 7, stride=2))
            padding = ((0, 0), (1, 1), (1, 1), (0, 0))
            x = jax.lax.reduce_window(x, -math.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), padding)
        for stage, depth in enumerate(DEPTHS[self.case.model]):
            for i in range(depth):
                x = self.block(x, f"layer{stage + 1}.{i}", WIDTH << stage, 2 if stage > 0 and i == 0 else 1)
        x = x.mean((1, 2))
        weight = self.source("fc.weight", (self.case.classes, x.shape[-1]))
        bias = self.source("fc.bias", (self.case.classes,))
        return x @ weight.astype(x.dtype).T + bias.astype(x.dtype)


def initial_state(case: Case, images: jax.Array) -> State:
    """The values are made on the host, so that nothing is compiled for them."""
    random = np.random.default_rng(0)
    values = {}

    def create(name: str, shape: tuple[int, ...]) -> jax.Array:
        if len(shape) > 1:
            value = random.uniform(-1, 1, shape) / math.sqrt(math.prod(shape[1:]))
        else:
            value = np.full(shape, name.endswith(("weight", "running_var")))
        values[name] = value.astype(np.float32)
        return jnp.zeros(shape, jnp.float32)

    jax.eval_shape(Network(case, create).logits, images)
    parameters = {name: value for name, value in values.items() if "running" not in name}
    velocities = {name: np.zeros_like(value) for name, value in parameters.items()}
    running = {name: value for name, value in values.items() if "running" in name}
    state: State = jax.device_put(State(parameters, velocities, running))
    return state


def step(case: Case, state: State, images: jax.Array, labels: jax.Array) -> tuple[State, jax.Array]:
    """Forward, loss, backward and Nesterov SGD. Returns the next state and the loss."""

    def loss_of(parameters: Tensors) -> tuple[jax.Array, Tensors]:
        tensors = parameters | state.running
        network = Network(case, lambda name, _: tensors[name])
        scores = jax.nn.log_softmax(network.logits(images).astype(jnp.float32))
        return -jnp.take_along_axis(scores, labels[:, None], axis=1).mean(), network.running

    (loss, running), gradients = jax.value_and_grad(loss_of, has_aux=True)(state.parameters)
    parameters, velocities = {}, {}
    for name, weight in state.parameters.items():
        gradient = gradients[name] + WEIGHT_DECAY * weight
        velocities[name] = MOMENTUM * state.velocities[name] + gradient
        parameters[name] = weight - LEARNING_RATE * (gradient + MOMENTUM * velocities[name])
    return State(parameters, velocities, running), loss


def measure(case: Case) -> Measurement:
    started = time.perf_counter()
    random = np.random.default_rng(0)
    pixels = random.random((case.batch, case.image_size, case.image_size, 3), np.float32)
    images = jax.device_put(((2 * pixels - 1) * math.sqrt(3)).astype(DTYPES[case.dtype]))
    labels = jax.device_put(random.integers(case.classes, size=case.batch, dtype=np.int32))
    state = initial_state(case, images)
    compiled = jax.jit(step, static_argnums=0, donate_argnums=1).lower(case, state, images, labels).compile()
    losses = []

    def time_steps(steps: int) -> float:
        """Returns the milliseconds of one. The host runs ahead of the GPU, and waits only at the end."""
        nonlocal state
        start = time.perf_counter()
        for _ in range(steps):
            state, loss = compiled(state, images, labels)
        losses.append(loss.block_until_ready())
        return 1000 * (time.perf_counter() - start) / steps

    time_steps(1)
    startup_seconds = time.perf_counter() - started

    steps = steps_per_run(time_steps(2))
    time_steps(steps)
    times = [time_steps(steps) for _ in range(RUNS)]
    memory = compiled.memory_analysis()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return Measurement(
        device=f"{jax.devices()[0].device_kind}, JAX {jax.__version__}",
        ms_per_step=statistics.median(times),
        peak_bytes=held + memory.temp_size_in_bytes,
        startup_seconds=startup_seconds,
        loss=float(losses[-1]),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("case", choices=CASES)
    case = CASES[parser.parse_args().case]
    if jax.default_backend() != "gpu":
        sys.exit("JAX finds no GPU.")
    measurement = measure(case)
    if not math.isfinite(measurement.loss):
        sys.exit("JAX's loss is not finite, so its time means nothing.")
    print(json.dumps(asdict(measurement)))


if __name__ == "__main__":
    main()
