"""PyTorch's side of layers.py: times PyTorch on what `twinfuse-bench --list` prints.

Reads the cases from stdin, and prints one JSON object for each.
"""

import argparse
import json
import math
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence

import torch
import torchvision
from torch_step import WARM_UP_STEPS, compile_only, describe_device

# These follow twinfuse-bench.
WARM_UP_CALLS = 5
RUNS = 7
RUN_MILLISECONDS = 25
CHANNELS = 3
CLASSES = 1000
LOSS_SCALE = 256

DTYPES = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32}
NORMS = (torch.nn.BatchNorm2d, torchvision.ops.FrozenBatchNorm2d)
KNOWN_KEYS = {"n", "c", "h", "w", "k", "r", "stride", "pad", "act", "residual", "mode", "dtype"}
BLOCK_KEYS = {"n", "c", "h", "w", "k", "width", "stride", "dtype"}
# The norms race on a size that no timed step has, so that no plan is made off the clock.
RACE_INPUT = (2, 632, 1400)

Figures = dict[str, float]
Norm = Callable[[int], torch.nn.Module]


def random_tensor(shape: Sequence[int], dtype: torch.dtype, deviation: float = 1) -> torch.Tensor:
    layout = torch.channels_last if len(shape) == 4 else torch.contiguous_format
    bound = deviation * math.sqrt(3)
    return torch.empty(shape, dtype=dtype, device="cuda", memory_format=layout).uniform_(-bound, bound)


def require_computed(name: str, tensor: torch.Tensor) -> None:
    size = tensor.float().abs().sum().item()
    if not math.isfinite(size) or size == 0:
        sys.exit(f"The magnitudes of PyTorch's {name} add up to {size}, so its time means nothing.")


def milliseconds_each(call: Callable[[], object], calls: int) -> float:
    start = torch.cuda.Event(enable_timing=True)
    end = torch.cuda.Event(enable_timing=True)
    start.record()
    for _ in range(calls):
        call()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / calls


def median_microseconds(call: Callable[[], object]) -> float:
    milliseconds_each(call, WARM_UP_CALLS)
    calls = max(int(RUN_MILLISECONDS / milliseconds_each(call, WARM_UP_CALLS)), 1)
    milliseconds_each(call, calls)
    return 1000 * statistics.median(milliseconds_each(call, calls) for _ in range(RUNS))


def freeze_norms(network: torch.nn.Module, dtype: torch.dtype) -> None:
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.eval().requires_grad_(False)
        elif isinstance(module, torchvision.ops.FrozenBatchNorm2d):
            # With f32 buffers it would widen the activations to f32, as under autocast it does anyway.
            module.to(dtype)


def time_passes(
    forward: Callable[[], torch.Tensor], x: torch.Tensor, parameters: Sequence[torch.Tensor]
) -> Figures:
    with torch.inference_mode():
        y = forward()
        require_computed("y", y)
        forward_us = median_microseconds(forward)
    dy = random_tensor(y.shape, y.dtype)
    inputs = [x.requires_grad_(), *parameters]

    def step() -> Sequence[torch.Tensor]:
        gradients: Sequence[torch.Tensor] = torch.autograd.grad(forward(), inputs, dy)
        return gradients

    for gradient in step():
        require_computed("gradient", gradient)
    return {"forward_us": forward_us, "forward_backward_us": median_microseconds(step)}


def time_layer_norm(keys: Mapping[str, str]) -> Figures:
    dtype = DTYPES[keys["dtype"]]
    norm = torch.nn.LayerNorm(int(keys["c"]), device="cuda", dtype=dtype)
    x = random_tensor([int(keys["n"]), int(keys["c"])], dtype)
    return time_passes(lambda: norm(x), x, list(norm.parameters()))


def time_convolution(keys: Mapping[str, str], norm_type: Norm | None) -> Figures:
    """Without a norm, the convolution has a bias."""
    dtype = DTYPES[keys["dtype"]]
    conv = torch.nn.Conv2d(
        int(keys["c"]),
        int(keys["k"]),
        kernel_size=int(keys["r"]),
        stride=int(keys.get("stride", "1")),
        padding=int(keys.get("pad", "0")),
        bias=norm_type is None,
    ).to("cuda", dtype, memory_format=torch.channels_last)
    norm = None
    if norm_type is not None:
        norm = norm_type(int(keys["k"])).to("cuda")
        freeze_norms(norm, dtype)
    x = random_tensor([int(keys[key]) for key in "nchw"], dtype)
    z = random_tensor(conv(x).shape, dtype) if keys.get("residual") == "1" else None
    relu = keys.get("act") == "relu"

    # In place, as torchvision's blocks are.
    def forward() -> torch.Tensor:
        y = conv(x)
        if norm is not None:
            y = norm(y)
        if z is not None:
            y += z
        return y.relu_() if relu else y

    return time_passes(forward, x, list(conv.parameters()))


def parse_spec(spec: str) -> tuple[str, dict[str, str]]:
    kind, *words = spec.split()
    return kind, dict(word.split("=") for word in words)


def time_layer(spec: str) -> Figures:
    torch.backends.cudnn.benchmark = True
    kind, keys = parse_spec(spec)
    if keys.keys() <= KNOWN_KEYS:
        if kind == "layernorm":
            return time_layer_norm(keys)
        if kind == "convbias":
            return time_convolution(keys, None)
        if kind == "convbn" and keys.get("mode") == "frozen":
            rivals = [time_convolution(keys, norm_type) for norm_type in NORMS]
            return {name: min(each[name] for each in rivals) for name in rivals[0]}
    sys.exit(f"torch_layers.py cannot build '{spec}'.")


def build_block(spec: str) -> torch.nn.Module:
    """Like twinfuse's, it has conv weights in the activations' type and batch norms in f32."""
    kind, keys = parse_spec(spec)
    resnet = torchvision.models.resnet
    kinds = {"basic": (resnet.BasicBlock, "k"), "bottleneck": (resnet.Bottleneck, "width")}
    if kind not in kinds or not keys.keys() <= BLOCK_KEYS or keys.keys() & {"k", "width"} != {kinds[kind][1]}:
        sys.exit(f"torch_layers.py cannot build '{spec}'.")
    block_type, width_key = kinds[kind]
    c, width, stride = int(keys["c"]), int(keys[width_key]), int(keys.get("stride", "1"))
    k = width * block_type.expansion
    projection = None
    if stride != 1 or k != c:
        projection = torch.nn.Sequential(resnet.conv1x1(c, k, stride), torch.nn.BatchNorm2d(k))
    block = block_type(c, width, stride, projection).to("cuda", memory_format=torch.channels_last)
    for module in block.modules():
        if isinstance(module, torch.nn.Conv2d):
            module.to(DTYPES[keys["dtype"]])
    return block


def make_block_step(spec: str, compiled: bool) -> Callable[[], Sequence[torch.Tensor]]:
    """Returns a function that gives dx and the gradients of all parameters, in training mode."""
    block = build_block(spec)
    _, keys = parse_spec(spec)
    x = random_tensor([int(keys[key]) for key in "nchw"], DTYPES[keys["dtype"]])
    with torch.no_grad():
        dy = random_tensor(block(x).shape, x.dtype)
    inputs = [x.requires_grad_(), *block.parameters()]
    # Blocks share their code. Dynamo would take a second one for a change of shape, and in the end give up.
    torch.compiler.reset()
    forward = torch.compile(block, dynamic=False) if compiled else block
    return lambda: torch.autograd.grad(forward(x), inputs, dy)


def time_block(spec: str, compiled: bool) -> Figures:
    torch.backends.cudnn.benchmark = True
    step = make_block_step(spec, compiled)
    torch.cuda.synchronize()
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        for _ in range(WARM_UP_STEPS):
            step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        gradients = step()
    microseconds = median_microseconds(graph.replay)
    for gradient in gradients:
        require_computed("gradient", gradient)
    return {"forward_backward_us": microseconds}


def make_resnet_step(norm_type: Norm, pixels: torch.Tensor) -> Callable[[int, int, int], torch.Tensor]:
    """Returns a function of n, h and w that takes a step and gives the stem's gradient."""
    network = torchvision.models.resnet50(norm_layer=norm_type, num_classes=CLASSES)
    convolutions = [module for module in network.modules() if isinstance(module, torch.nn.Conv2d)]
    for conv in convolutions:
        # twinfuse's initial values. torchvision's count on batch statistics to stay within f16.
        conv.reset_parameters()
    network.to("cuda", memory_format=torch.channels_last)
    freeze_norms(network, torch.float16)
    network.fc.requires_grad_(False)
    weights = [conv.weight for conv in convolutions]
    dy = random_tensor([RACE_INPUT[0], CLASSES], torch.float16, LOSS_SCALE)

    def step(n: int, h: int, w: int) -> torch.Tensor:
        x = pixels[: n * h * w * CHANNELS].view(n, h, w, CHANNELS).permute(0, 3, 1, 2)
        with torch.autocast("cuda", dtype=torch.float16):
            y = network(x)
        return torch.autograd.grad(y, weights, dy)[0]

    return step


def time_changing_shapes(steps: Sequence[Sequence[int]]) -> Figures:
    torch.backends.cudnn.benchmark = False
    largest = max(math.prod(size) for size in [*steps, RACE_INPUT])
    pixels = random_tensor([largest * CHANNELS], torch.float16)

    def race(rival: Callable[[int, int, int], torch.Tensor]) -> float:
        return median_microseconds(lambda: rival(*RACE_INPUT))

    step = min((make_resnet_step(norm_type, pixels) for norm_type in NORMS), key=race)
    torch.cuda.synchronize()
    torch.cuda.empty_cache()

    started = time.perf_counter()
    for size in steps:
        gradient = step(*size)
    torch.cuda.synchronize()
    seconds = time.perf_counter() - started
    require_computed("gradient", gradient)
    return {"total_s": seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--compile", action="store_true", help="time blocks under torch.compile")
    mode.add_argument("--compile-only", action="store_true", help="for layers.py --precompile")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("PyTorch finds no GPU.")
    torch.manual_seed(0)
    for line in sys.stdin:
        case = json.loads(line)
        if options.compile_only:
            compile_only(make_block_step(case["spec"], compiled=True))
            continue
        if case.get("block"):
            figures = time_block(case["spec"], options.compile)
        else:
            figures = time_layer(case["spec"]) if "spec" in case else time_changing_shapes(case["steps"])
        print(json.dumps({"case": case["case"], "device": describe_device(), "figures": figures}), flush=True)


if __name__ == "__main__":
    main()
