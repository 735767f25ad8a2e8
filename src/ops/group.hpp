// A group is a few ops that one kernel may run together: one op or a pair, with the ops of a batch norm that
// are Attached to that. It means what they mean one after the other. So it needs no definition of its own:
// each member is judged on what it really read, and for that a transient result is written too.
#pragma once

#include <optional>
#include <span>

#include "ops/program.hpp"

namespace twinfuse::core {

// In the order in which they run.
enum class Role { kBnApply, kTail, kFirst, kSecond, kFinalize };

// One op of a group, and which of the group's ports each of its own is. Role::kFirst keeps all its names.
struct Member {
  Op op;
  Role role = Role::kFirst;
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
std::optional<Member> member(const Op& op, Role role);

// A group without one of its attached ops. Without Role::kFinalize, the other members keep their places.
Op without(Op op, Role role);

// The member that an attached tail makes an input of, and that input.
std::pair<Role, Port> reader_of_tail(const Op& op);

// Whether a member's result at its own port is transient.
bool is_transient(const Op& group, Role role, Port port);

// `first` with a Companion, which may not be able to hold all of `second`.
Op paired(Op first, const Op& second, Link link);

// One for each member.
std::vector<Step> member_steps(const Step& step);

// The group in the place of those steps. Nothing unless they have just its members, in any order, and the
// same tensor wherever it links two of them.
std::optional<Step> assemble(const Op& group, std::span<const Step> steps);

// The member that has one of the op's ports, and its own name for that. Of several it is the one that writes
// it, or else the last.
struct Origin {
  Op op;
  Port port;
};
Origin origin_of(const Op& op, Port port);

}  // namespace twinfuse::core
