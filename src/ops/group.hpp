// A group is two ops that one kernel may run together. It means what they mean one after the other, and
// writes all that they write. So it needs no definition of its own: each member is judged on what it really
// read.
#pragma once

#include <optional>

#include "ops/program.hpp"

namespace twinfuse::core {

// One op of a group, and which of the group's ports each of its own is. The first keeps all its names.
struct Member {
  Op op;
  std::vector<std::pair<Port, Port>> places = {};

  Port place(Port own) const { return std::ranges::find(places, own, &std::pair<Port, Port>::first)->second; }

  // Its own Args or Binding, from the group's.
  template <class ByPort>
  ByPort pick(const ByPort& all) const {
    ByPort own;
    for (const auto& [port, place] : places) own[port] = all[place];
    return own;
  }
};

// Of a group; or the op itself.
std::vector<Member> members(const Op& op);

// Nothing if a Companion cannot hold the second op.
std::optional<Op> grouped(const Op& first, const Op& second, Link link);

// The group's tensors, from those of its members.
Binding grouped(const Op& group, const Binding& first, const Binding& second);

// The member that has one of the op's ports, and its own name for that. If both do, the one that writes it,
// or else the second.
struct Origin {
  Op op;
  Port port;
};
Origin origin_of(const Op& op, Port port);

}  // namespace twinfuse::core
