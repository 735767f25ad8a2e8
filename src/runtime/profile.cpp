// Executable: timing each part of a forward and a backward call in its place.
#include <algorithm>
#include <numeric>

#include "base/text.hpp"
#include "runtime/executable.hpp"
#include "runtime/roofline.hpp"

namespace twinfuse::layers {

using core::require;

std::vector<TensorView> Executable::with_scratch_statistics(const ForwardArgs& args,
                                                            std::vector<Buffer>& scratch) const {
  core::Device& device = *engine_->platform.device;
  std::vector<TensorView> parameters(args.parameters.begin(), args.parameters.end());
  if (parameters.size() != parameters_.size()) return parameters;  // The call reports it.
  for (const External& external : forward_.externals) {
    if (external.role != Role::kParameter || !external.written || !args.update_running_statistics) continue;
    TensorView& view = parameters[external.index];
    const TensorView own = checked_view(external.slot, view, true, device);
    scratch.push_back(device.allocate(element_count(own.shape) * size_of(own.dtype)));
    view = {scratch.back().data(), own.dtype, own.shape};
    device.convert(conversion(own, view), args.stream);
  }
  return parameters;
}

OpProfile Executable::describe(const Part& part) const {
  const bool backward = part.instruction >= backward_.begin;
  if (part.converted != nullptr) {
    const TensorView& dense = part.converted->dense;
    const std::size_t bytes = part.converted->bytes() + element_count(dense.shape) * size_of(part.dtype);
    return {.layer = part.converted->name,
            .op = "convert",
            .backward = backward,
            .bytes = static_cast<double>(bytes)};
  }
  const compat::Instruction& instruction = planned_.instructions[part.instruction];
  const compat::Kernel& kernel = *instruction.kernel;
  return {.layer = instruction.layer,
          .op = core::describe(kernel.op),
          .backward = backward,
          .backend = kernel.backend,
          .plan = kernel.name,
          .bytes = static_cast<double>(core::traffic(kernel.op)),
          .flops = core::flops(kernel.op)};
}

Profile Executable::profile(ForwardArgs forward_args, std::optional<BackwardArgs> backward_args) const {
  core::Device& device = *engine_->platform.device;
  const core::Device::Scope scope(device);
  require(!forward_args.check && !(backward_args && backward_args->check), "A profile cannot be checked.");
  require(!(backward_args && backward_args->accumulate),
          "A profile repeats the calls, so it cannot accumulate gradients.");
  require(!device.is_capturing(forward_args.stream) &&
              !(backward_args && device.is_capturing(backward_args->stream)),
          "A profile allocates and synchronizes, so it cannot be captured.");
  std::vector<Buffer> scratch;
  const std::vector<TensorView> parameters = with_scratch_statistics(forward_args, scratch);
  forward_args.parameters = parameters;
  device.synchronize(forward_args.stream);
  if (backward_args) {
    backward_args->on_gradient = {};
    device.synchronize(backward_args->stream);
  }

  // Without the all-reduce hook: other ranks would not make these calls.
  const auto call = [&](Stream stream, const Tracer* tracer) {
    forward_args.stream = stream;
    forward(forward_args, {}, tracer);
    if (!backward_args) return;
    backward_args->stream = stream;
    backward(*backward_args, {}, tracer);
  };
  const auto time_whole = [&](const Tracer* tracer) {
    const auto work = [&](Stream stream, const std::function<void()>& mark) {
      mark();
      call(stream, tracer);
      mark();
    };
    return device.time_parts(work).front();
  };
  std::vector<Part> parts;
  const std::vector<double> times = device.time_parts([&](Stream stream, const std::function<void()>& mark) {
    parts.clear();
    const Tracer tracer = [&](const Part& part) {
      parts.push_back(part);
      mark();
    };
    mark();
    call(stream, &tracer);
  });

  Profile result{.spec = planned_.report.spec,
                 .device = planned_.report.device,
                 .microseconds = std::accumulate(times.begin(), times.end(), 0.0)};
  if (device.is_gpu() && !times.empty()) {
    // An event takes about as long as a small op. The same calls without any show how long.
    const Tracer unmarked = [](const Part& /*part*/) {};
    const double each = (result.microseconds - time_whole(&unmarked)) / static_cast<double>(times.size());
    result.event_microseconds = std::max(0.0, std::min(each, 0.9 * std::ranges::min(times)));
    result.microseconds = time_whole(nullptr);
  }
  result.bytes_per_second = measure_bandwidth(device);
  result.flops_per_second = measure_matrix_rate(engine_->platform, settings_.dtype, settings_.tf32);
  for (std::size_t i = 0; i < parts.size(); ++i) {
    OpProfile& op = result.ops.emplace_back(describe(parts[i]));
    op.microseconds = times[i] - result.event_microseconds;
    op.roofline_microseconds =
        1e6 * std::max(op.bytes / result.bytes_per_second, op.flops / result.flops_per_second);
  }
  return result;
}

}  // namespace twinfuse::layers
