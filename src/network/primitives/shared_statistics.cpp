#include "network/primitives/shared_statistics.hpp"

namespace twinfuse::core {
namespace {

using enum Port;

// The values whose channels make up this one, in order.
std::vector<NodeId> parts_of(const Network& network, NodeId value) {
  std::vector<NodeId> parts, open{value};
  while (!open.empty()) {
    const NodeId next = open.back();
    open.pop_back();
    const std::vector<NodeId>& inputs = network.nodes()[next].inputs;
    if (network.as<Concat>(next) == nullptr) {
      parts.push_back(next);
    } else {
      open.insert(open.end(), inputs.rbegin(), inputs.rend());
    }
  }
  return parts;
}

}  // namespace

Binding write_shared_moments(ForwardWriter& out, NodeId norm) {
  const NodeId x = out.input(norm);
  const TensorId input = out.tensor(x);
  const std::vector<NodeId> parts = parts_of(out.network(), x);
  const auto all = static_cast<std::int32_t>(out.shape(x)[3]);
  std::vector<NodeId> known = parts;
  std::int32_t shared = all;
  for (; !known.empty() && !out.moments().contains(known); known.pop_back())
    shared -= static_cast<std::int32_t>(out.shape(known.back())[3]);
  if (shared == all) return out.moments().at(known);

  Op rest = out.on(norm, {.kind = OpKind::kStats, .epilogue = {.moments = Moments::kCentred}});
  rest.shape.c -= shared;
  if (shared > 0) rest.slices.x = {shared, all};
  const Binding fresh = out.add(norm, rest, {{kX, input}});
  Binding whole{{kMoment1, fresh[kMoment1]}, {kMoment2, fresh[kMoment2]}};
  const auto copy = [&](TensorId from, std::int32_t first, std::int32_t end, TensorId to) {
    Op op = out.per_channel(norm, {.kind = OpKind::kCopy, .slices = {.y = {first, all}}});
    op.shape.c = end - first;
    return out.add(norm, op, {{kX, from}, {kY, to}})[kY];
  };
  for (const Port port : {kMoment1, kMoment2}) {
    if (shared > 0)
      whole[port] = copy(fresh[port], shared, all, copy(out.moments().at(known)[port], 0, shared, kNoTensor));
  }
  return out.moments()[parts] = whole;
}

}  // namespace twinfuse::core
