#include "ops/group.hpp"

#include <stdexcept>

namespace twinfuse::core {
namespace {

using enum Port;
using Links = std::vector<std::pair<Port, Port>>;  // From a member's own port to the group's.

// A pair has the slices of both its ops.
Op with_own_slices(Op op) {
  Slices own;
  for (const PortInfo& info : op.has_slices() ? ports(op) : std::vector<PortInfo>{}) {
    if (Slice* const slice = slice_at(own, info.port)) *slice = info.slice;
  }
  op.slices = own;
  return op;
}

Op first_of(Op op) {
  op = without(op, Role::kFinalize);
  op.attached = {};
  return std::exchange(op.companion, {}).link == Link::kNone ? op : with_own_slices(op);
}

Op second_of(const Op& op) {
  const Companion& own = op.companion;
  return with_own_slices({.kind = own.kind,
                          .shape = own.shape,
                          .dtype = op.dtype,
                          .tf32 = op.tf32,
                          .gram = own.gram,
                          .prologue = own.prologue,
                          .epilogue = own.epilogue,
                          .slices = op.slices});
}

Op bn_apply_of(const Op& op) {
  Op apply{OpKind::kBnApply, op.shape.output(), op.dtype};
  apply.prologue.excited = op.attached.excited;
  if (!op.attached.unpools) return apply;
  apply.shape = stem_pool(apply.shape);
  apply.prologue = {.unpool = true, .activation = gated_relu(Gate::kRecompute)};
  return apply;
}

Op tail_before(const Op& reader) {
  return {.kind = OpKind::kTail,
          .shape = reader.shape.input(),
          .dtype = reader.dtype,
          .epilogue = {.activation = kRelu, .pivoted = true}};
}

Op finalize_after(const Op& summer, const Op& group) {
  return {.kind = OpKind::kFinalize,
          .shape = summer.kind == OpKind::kStats ? summer.shape : summer.shape.output(),
          .dtype = group.dtype,
          .eps = group.eps,
          .momentum = group.momentum,
          .prologue = {.moments = Moments::kCentred, .shifted = summer.kind == OpKind::kGramMoments}};
}

// Gives the members their places, one after the other.
class Seating {
 public:
  explicit Seating(const Op& op) {
    const Member first = add(first_of(op), Role::kFirst, {});
    Member last = first;
    if (op.is_pair()) last = add(second_of(op), Role::kSecond, links_to(first, op.companion.link));
    if (op.attached.tail != Made::kNo) {
      const auto [role, port] = reader_of_tail(op);
      const Member& reader = role == Role::kFirst ? first : last;
      Links links{{kY, reader.place(port)}};
      if (port == kZ && op.epilogue.bn_sums) links.emplace_back(kX, kX);  // They are the same norm's.
      add(tail_before(reader.op), Role::kTail, links);
    }
    if (op.attached.bn_apply != Made::kNo) add(bn_apply_of(op), Role::kBnApply, {{kDx, kDy}});
    if (op.attached.finalize) {
      Links links = last.places;
      std::erase_if(links, [](const auto& link) {
        return link.first != kMoment1 && link.first != kMoment2 && link.first != kShift;
      });
      add(finalize_after(last.op, op), Role::kFinalize, links);
    }
    std::ranges::sort(members_, {}, &Member::role);
  }

  bool has_room() const { return spare_ <= kPortCount; }
  std::vector<Member> take() { return std::move(members_); }

 private:
  static Links links_to(const Member& first, Link link) {
    if (link == Link::kDy) return {{kDy, kDy}};
    if (link == Link::kDyAndX) return {{kDy, kDy}, {kX, kX}};
    return {first.op.kind == OpKind::kDataGrad ? std::pair(kDy, kDx) : std::pair(kX, kY)};
  }

  Member add(const Op& op, Role role, const Links& links) {
    Member member{op, role};
    for (const PortInfo& info : ports(op)) {
      const auto link = std::ranges::find(links, info.port, &std::pair<Port, Port>::first);
      const bool taken = std::ranges::count(taken_, info.port) > 0;
      const Port place = link != links.end() ? link->second : taken ? static_cast<Port>(spare_++) : info.port;
      member.places.emplace_back(info.port, place);
    }
    for (const auto& [port, place] : member.places) taken_.push_back(place);
    return members_.emplace_back(std::move(member));
  }

  std::vector<Member> members_;
  std::vector<Port> taken_;
  int spare_ = static_cast<int>(kSpare1);
};

}  // namespace

std::vector<Member> members(const Op& op) {
  Seating seating(op);
  if (!seating.has_room()) throw std::logic_error("A group has too few spare ports.");
  return seating.take();
}

std::optional<Member> member(const Op& op, Role role) {
  std::vector<Member> all = members(op);
  const auto found = std::ranges::find(all, role, &Member::role);
  return found == all.end() ? std::nullopt : std::optional(std::move(*found));
}

Op without(Op op, Role role) {
  if (role == Role::kBnApply) op.attached = {.tail = op.attached.tail, .finalize = op.attached.finalize};
  if (role == Role::kTail) op.attached.tail = Made::kNo;
  if (role == Role::kFinalize && std::exchange(op.attached.finalize, false)) op.eps = op.momentum = 0;
  return op;
}

std::pair<Role, Port> reader_of_tail(const Op& op) {
  if (op.epilogue.corrected) return {Role::kFirst, kZ};
  return {op.is_pair() && op.companion.kind == OpKind::kProducts ? Role::kSecond : Role::kFirst, kX};
}

bool is_transient(const Op& group, Role role, Port port) {
  if (role == Role::kBnApply) return group.attached.bn_apply == Made::kTransient && port == kDx;
  return role == Role::kTail && group.attached.tail == Made::kTransient &&
         (port == kY || (port == kPivot && !group.gram));
}

Op paired(Op first, const Op& second, Link link) {
  first.companion = {link, second.kind, second.shape, second.gram, second.prologue, second.epilogue};
  if (second.slices.x.pitch != 0) first.slices.x = second.slices.x;
  return first;
}

std::vector<Step> member_steps(const Step& step) {
  std::vector<Step> steps;
  for (const Member& each : members(step.op))
    steps.push_back({each.op, each.pick(step.tensors), step.layer_of(steps.size())});
  return steps;
}

std::optional<Step> assemble(const Op& group, std::span<const Step> steps) {
  Seating seating(group);
  if (!seating.has_room()) return std::nullopt;
  std::vector<Step> left;
  for (const Step& step : steps) std::ranges::move(member_steps(step), std::back_inserter(left));
  Step whole{group, {}, {}};
  std::vector<Port> transient;
  for (const Member& each : seating.take()) {
    const auto own = std::ranges::find(left, each.op, &Step::op);
    if (own == left.end()) return std::nullopt;
    for (const auto& [port, place] : each.places) {
      TensorId& tensor = whole.tensors[place];
      if (tensor != kNoTensor && tensor != own->tensors[port]) return std::nullopt;
      tensor = own->tensors[port];
      if (is_transient(group, each.role, port)) transient.push_back(place);
    }
    if (each.role == Role::kFirst) whole.layer = own->layer;
    whole.member_layers.push_back(own->layer);
    left.erase(own);
  }
  for (const Port port : transient) whole.tensors[port] = kNoTensor;
  return left.empty() ? std::optional(whole) : std::nullopt;
}

Origin origin_of(const Op& op, Port port) {
  if (!op.is_group()) return {op, port};
  Origin origin{op, port};
  for (const Member& each : members(op)) {
    for (const PortInfo& info : ports(each.op)) {
      if (each.place(info.port) != port) continue;
      origin = {each.op, info.port};
      if (info.writes()) return origin;
    }
  }
  return origin;
}

}  // namespace twinfuse::core
