// Executable: reading what a run decided at its activations' kinks and in its max pools, and making a plain
// run follow them. Two right runs decide differently where a value is within rounding of a kink, and their
// gradients then differ by far more than rounding.
#include <algorithm>

#include "runtime/executable.hpp"

namespace twinfuse::layers {
namespace {

using core::Port;

std::vector<Port> deciding_ports(const core::Op& op) {
  if (op.kind == core::OpKind::kMaxPool) return {Port::kArgmax};
  if (op.gate() == core::Gate::kRecompute)
    return {Port::kX, Port::kMean, Port::kInvStd, Port::kGamma, Port::kBeta};
  if (op.gate() == core::Gate::kInput) return {Port::kU};
  return {op.has_mask() ? Port::kMask : Port::kY};
}

}  // namespace

void* Executable::saved_address(TensorId tensor, const BufferView& saved) const {
  const auto place = std::ranges::find(lasting_.internals, tensor, &std::pair<TensorId, Place>::first);
  const auto reads = [&](const std::vector<TensorId>& each) { return std::ranges::count(each, tensor) > 0; };
  const bool read =
      std::any_of(reads_.begin() + static_cast<std::ptrdiff_t>(backward_.begin), reads_.end(), reads);
  return read && place != lasting_.internals.end() ? core::advance(saved.data, place->second.offset)
                                                   : nullptr;
}

std::optional<Decisions> Executable::decisions(std::size_t decider, const BackwardArgs& args) const {
  core::Device& device = *engine_->platform.device;
  const core::Device::Scope scope(device);
  const auto& [op, tensors, member] = deciders().at(decider);
  std::vector<Buffer> dense_copies;
  core::Args sources;
  for (const Port port : deciding_ports(op)) {
    sources[port] = saved_address(tensors[port], args.saved);
    if (sources[port] != nullptr) continue;
    const auto external = std::ranges::find(backward_.externals, tensors[port], &External::tensor);
    if (external == backward_.externals.end() || external->first < 0) return std::nullopt;
    const TensorView& given = view_of(*external, nullptr, &args);
    if (given.data == nullptr) return std::nullopt;
    const TensorView view = checked_view(external->slot, given, false, device);
    sources[port] = view.data;
    if (is_direct(external->slot, view)) continue;
    TensorView dense = external->slot.dense;
    sources[port] = dense.data = dense_copies.emplace_back(device.allocate(external->slot.bytes())).data();
    device.convert(conversion(view, dense), args.stream);
  }

  const bool pools = op.kind == core::OpKind::kMaxPool;
  const std::size_t bytes = pools ? element_count(op.shape.output().input_shape())
                                  : core::mask_bytes(core::Gate::kBits, op.shape.rows(), op.shape.c);
  if (pools || op.gate() == core::Gate::kBits) {
    const Buffer copy = device.allocate(bytes);
    device.queue_copy(copy.data(), sources[deciding_ports(op).front()], bytes, args.stream);
    return Decisions{copy, copy};
  }
  const auto both = std::make_shared<Buffer>(device.allocate(2 * bytes));
  Decisions result{{{both, both->data()}, bytes}, {{both, core::advance(both->data(), bytes)}, bytes}};
  engine_->platform.inspector->apply(
      core::TakeDecisions{op, sources, static_cast<std::uint8_t*>(result.taken.data()),
                          static_cast<std::uint8_t*>(result.reversed.data())},
      args.stream);
  if (!dense_copies.empty()) device.synchronize(args.stream);
  return result;
}

void Executable::impose(std::size_t decider, const Buffer& decisions, const BufferView& saved,
                        Stream stream) const {
  const auto& [op, tensors, member] = deciders().at(decider);
  void* const own = saved_address(tensors[deciding_ports(op).front()], saved);
  if (own != nullptr && decisions.bytes() > 0)
    engine_->platform.device->queue_copy(own, decisions.data(), decisions.bytes(), stream);
}

}  // namespace twinfuse::layers
