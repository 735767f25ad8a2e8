#include "ops/group.hpp"

#include <stdexcept>

namespace twinfuse::core {
namespace {

Op second_of(const Op& op) {
  const Companion& own = op.companion;
  return {.kind = own.kind,
          .shape = own.shape,
          .dtype = op.dtype,
          .tf32 = op.tf32,
          .gram = own.gram,
          .prologue = own.prologue,
          .epilogue = own.epilogue,
          .slices = op.slices};
}

Member alone(Op op) {
  op.companion = {};
  Member member{op};
  for (const PortInfo& info : ports(op)) member.places.emplace_back(info.port, info.port);
  return member;
}

bool has(const Member& member, Port port) {
  return std::ranges::count(member.places, port, &std::pair<Port, Port>::first) > 0;
}

// The first member's port that the link makes of the second one's.
std::optional<Port> linked(const Member& first, Link link, Port port) {
  if (link == Link::kResult && has(first, Port::kDx))
    return port == Port::kDy ? std::optional(Port::kDx) : std::nullopt;
  if (link == Link::kResult) return port == Port::kX ? std::optional(Port::kY) : std::nullopt;
  return port == Port::kDy || (port == Port::kX && link == Link::kDyAndX) ? std::optional(port)
                                                                          : std::nullopt;
}

// Nothing if the spare ports run out.
std::optional<Member> beside(const Member& first, const Op& op) {
  Member second = alone(second_of(op));
  auto spare = static_cast<int>(Port::kSpare1);
  for (auto& [port, place] : second.places) {
    if (const std::optional<Port> shared = linked(first, op.companion.link, port)) {
      place = *shared;
    } else if (has(first, port)) {
      if (spare == kPortCount) return std::nullopt;
      place = static_cast<Port>(spare++);
    }
  }
  return second;
}

}  // namespace

std::vector<Member> members(const Op& op) {
  std::vector<Member> all{alone(op)};
  if (!op.is_group()) return all;
  std::optional<Member> second = beside(all.front(), op);
  if (!second) throw std::logic_error("A group has too few spare ports.");
  all.push_back(std::move(*second));
  return all;
}

std::optional<Op> grouped(const Op& first, const Op& second, Link link) {
  Op group = first;
  group.companion = {link, second.kind, second.shape, second.gram, second.prologue, second.epilogue};
  const bool fits = !first.is_group() && second_of(group) == second && beside(alone(first), group);
  return fits ? std::optional(group) : std::nullopt;
}

Binding grouped(const Op& group, const Binding& first, const Binding& second) {
  Binding all = first;
  const std::vector<Member> both = members(group);
  for (const auto& [port, place] : both.back().places) all[place] = second[port];
  return all;
}

Origin origin_of(const Op& op, Port port) {
  if (!op.is_group()) return {op, port};
  std::vector<Member> both = members(op);
  if (op.companion.link != Link::kResult) std::ranges::reverse(both);
  for (const Member& member : both) {
    const auto found = std::ranges::find(member.places, port, &std::pair<Port, Port>::second);
    if (found != member.places.end()) return {member.op, found->first};
  }
  return {op, port};
}

}  // namespace twinfuse::core
