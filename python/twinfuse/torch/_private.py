"""All that the plugin takes from PyTorch's private interface. Look here first after an upgrade."""

import traceback
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch._dynamo
from torch import Tensor, fx, nn
from torch._C._dynamo.eval_frame import set_eval_frame
from torch._dynamo import exc
from torch._dynamo.eval_frame import skip_code
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

Function = TypeVar("Function", bound=Callable[..., Any])
Compiler = Callable[..., Any]  # A backend of torch.compile.

MOST_CAPTURES = 64  # Of one forward, each for other modes, types or attributes.

FUNCTIONS = torch._C._nn  # Some of torch.nn.functional appear in a graph as these.
REPLICATE = "_replicate_for_data_parallel"  # The name of a method of each module.
add_to_each = torch._foreach_add_
graph_break = torch._dynamo.graph_break
_CHECKPOINT = "tag_activation_checkpoint"
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_GLOBAL_HOOKS = [getattr(nn.modules.module, f"_global{name}") for name in _HOOKS]


_SETTINGS = {
    "allow_unspec_int_on_nn_module": True,  # A module's counter is no reason to trace again.
    "optimize_ddp": False,  # The partitioner makes its own parts.
    "skip_tensor_guards_with_matching_dict_tags": False,  # A parameter may change in place.
    "trace_numpy": False,  # It would draw from PyTorch's generator.
}
_SETTINGS = {name: value for name, value in _SETTINGS.items() if hasattr(torch._dynamo.config, name)}


def capture_settings() -> Any:
    """A context in which Dynamo suits fuse()."""
    return torch._dynamo.config.patch({"recompile_limit": MOST_CAPTURES, **_SETTINGS})


def lenient_capture() -> Any:
    """A context in which a frame that Dynamo fails on simply runs."""
    return torch._dynamo.config.patch(suppress_errors=True)


def arose_in_tracing(error: Exception) -> bool:
    """Under fullgraph=True, none of the function has run then."""
    files = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__))
    own = isinstance(error, (exc.TorchDynamoException, exc.FailOnRecompileLimitHit))
    return own or "torch._dynamo.convert_frame" in files


def never_a_frame(function: Function) -> Function:
    """Dynamo still follows calls of it, but starts no graph there."""
    skip_code(function.__code__)
    return function


@never_a_frame
def in_compiled_function() -> bool:
    """Outside of its graphs, as after a graph break. PyTorch 2.7's getter for this frees what it returns."""
    callback = set_eval_frame(None)
    set_eval_frame(callback)
    return bool(callback)


def _graph_in_progress() -> Any:
    return InstructionTranslator.current_tx().output


def _layers_of_backend() -> list[Any]:
    layers = [_graph_in_progress().compiler_fn]
    while inner := getattr(layers[-1], "_torchdynamo_orig_backend", None) or getattr(
        layers[-1], "compiler_fn", None
    ):
        layers.append(inner)
    return layers


def backend_in_use() -> Any:
    """What torch.compile was given, for the graph in progress."""
    return _layers_of_backend()[-1]


def wrap_compiler(wrapper: Callable[[Compiler], Compiler]) -> None:
    """Changes the backend for the graph that Dynamo is tracing, once. An export's stays."""
    graph = _graph_in_progress()
    if not graph.export and not getattr(graph, "twinfuse_wrapped", False):
        graph.compiler_fn, graph.twinfuse_wrapped = wrapper(graph.compiler_fn), True


def traced_modules() -> list[nn.Module]:
    """Those that the graph in progress has come across, the outermost first."""
    return [each for each in _graph_in_progress().side_effects.keepalive if isinstance(each, nn.Module)]


def inductor(mode: str | None, options: Any) -> Compiler:
    return torch._TorchCompileInductorWrapper(mode, options, None)


def inductor_records_cuda_graphs(ours: Compiler) -> bool:
    """For the graph in progress, as under reduce-overhead. `ours` hands its mode on to Inductor."""
    *wrappers, backend = _layers_of_backend()
    if backend is ours:
        given = getattr(wrappers[-1], "kwargs", {})
        backend = inductor(given.get("mode"), given.get("options"))
    return isinstance(backend, torch._TorchCompileInductorWrapper) and bool(
        backend.config.get("triton.cudagraphs")
    )


def checkpointed_body(module: fx.GraphModule, node: fx.Node) -> Any:
    """The graph that the node runs under activation checkpointing, or None."""
    if getattr(node.target, "__name__", "") != _CHECKPOINT:
        return None
    return getattr(module, str(node.all_input_nodes[0].target))


def is_only_a_tag(body: fx.GraphModule) -> bool:
    """Unless a compiler reads it, such a checkpoint keeps all its activations."""
    return "_checkpoint_context_fn" not in body.meta


def is_remark(node: fx.Node) -> bool:
    """It has neither a result nor an effect on other operators."""
    return node.target in (torch._C._log_api_usage_once, torch._assert, torch._check)


def is_plain_example(tensor: Tensor) -> bool:
    return type(tensor) is FakeTensor and tensor.layout == torch.strided and not tensor.is_neg()


def size_hint(size: Any) -> int:
    """What a symbol was in the traced call. Unlike int(), it adds no guard."""
    return size if isinstance(size, int) else int(size.node.hint or 0)


def has_hooks(module: nn.Module) -> bool:
    return any(getattr(module, name) for name in _HOOKS)


def hooks_registered() -> int:
    """Grows with each hook that anything gets."""
    return torch.utils.hooks.RemovableHandle.next_id


def caller(node: fx.Node) -> int | None:
    """The id() of the innermost module whose call the node is part of. None in the traced function itself."""
    key = next(reversed(node.meta.get("nn_module_stack") or {"": None})).partition("@")[0]
    return int(key) if key.isdigit() else None


def convolution_method() -> object:
    """What Conv2d.forward calls, and some tools patch."""
    return nn.Conv2d._conv_forward


def has_statistics(module: nn.Module) -> bool:
    """Whether it is a batch norm of any class, frozen or not."""
    return "running_var" in module._buffers and not isinstance(module, nn.modules.instancenorm._InstanceNorm)


def children(module: nn.Module) -> Any:
    """With repeats, unlike children()."""
    return module._modules.values()


class _UncompiledCall:
    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.uncompiled = torch.compiler.disable(module._call_impl)  # type: ignore[no-untyped-call]

    @never_a_frame
    def __call__(self, /, *arguments: Any, **options: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return self.module._call_impl(*arguments, **options)  # type: ignore[no-untyped-call]
        return self.uncompiled(*arguments, **options)


def call_uncompiled(module: nn.Module, wanted: bool) -> None:
    """Lets no graph start in the module's hooks, unless someone has compiled that very module."""
    current = module._compiled_call_impl
    if wanted and current is None:
        module._compiled_call_impl = _UncompiledCall(module)
    elif not wanted and isinstance(current, _UncompiledCall):
        del module._compiled_call_impl


def is_recording() -> bool:
    """Under torch.jit.trace, torch.fx or torch.export, whose graphs should run without twinfuse."""
    tracer = fx._symbolic_trace
    symbolic = getattr(tracer, "is_fx_symbolic_tracing", tracer.is_fx_tracing)()
    return bool(symbolic or torch._C._get_tracing_state() or torch.compiler.is_exporting())


def interception() -> str:
    """What has to see each of PyTorch's operators or modules now, as a clause. Empty if nothing has."""
    if any(_GLOBAL_HOOKS):
        return "there are hooks on all modules"
    if torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0:
        return "it is under a torch.func transform or forward-mode differentiation"
    return "it is under a TorchDispatchMode" if torch._C._len_torch_dispatch_stack() else ""


class _ByteCounter(TorchDispatchMode):  # type: ignore[no-untyped-call]
    moved = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        written = [each for each in tree_leaves(result) if isinstance(each, Tensor)]
        if written and not func.is_view:
            tensors = [each for each in tree_leaves(args) if isinstance(each, Tensor)] + written
            self.moved += sum(min(each.nbytes, each.untyped_storage().nbytes()) for each in tensors)
        return result


def bytes_moved(run: Callable[[Sequence[Any]], object], arguments: Sequence[Any]) -> int:
    """What the operators of run(arguments) read and write. None of them really runs."""
    fake, counter = FakeTensorMode(allow_non_fake_inputs=True), _ByteCounter()  # type: ignore[no-untyped-call]
    copies = [
        fake.from_tensor(each, static_shapes=True) if isinstance(each, Tensor) else each for each in arguments
    ]
    with fake, counter, torch.autograd.set_multithreading_enabled(False):
        run(copies)
    return counter.moved


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def retains_graph() -> bool:
    """Whether the running backward pass may be followed by another over the same graph."""
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())


def has_memory(tensor: Tensor) -> bool:
    return torch._C._has_storage(tensor)


def is_lazy(tensor: Tensor) -> bool:
    """Its memory does not hold its values."""
    return tensor.is_neg() or tensor._is_zerotensor()


def process_group(name: str) -> Any:
    return torch.distributed.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type, attr-defined]
