// What the backends offer during one planning call, and what became of each candidate.
#pragma once

#include <map>
#include <optional>

#include "compat/platform.hpp"
#include "compat/select/choice.hpp"

namespace twinfuse::compat {

struct Entry {
  const core::Backend* backend = nullptr;
  core::Candidate candidate;
  std::optional<core::Built> built = {};  // Loses its plan, and gains a refusal, if the plan fails to run.
  std::optional<std::string> fault = {};  // Set by admission; empty if it passed.
  double microseconds = 0;

  Kernel kernel(const core::Op& op) const;
};

struct Answer {
  std::vector<Entry> entries;
  std::string refusal;
  std::string warning;
};

class Offers {
 public:
  struct Question {
    const core::Backend* backend;
    core::Op op;
  };

  Offers(const Platform& platform, bool deterministic) : platform_(platform), deterministic_(deterministic) {}

  // Both work on several threads, since heuristics and run-time compilation are slow, and skip what is done.
  void ask(const std::vector<Question>& questions);
  void build(std::vector<Entry*> entries);

  Answer& answer(const core::Backend& backend, const core::Op& op);

 private:
  const Platform& platform_;
  bool deterministic_;
  std::map<std::pair<const core::Backend*, std::string>, Answer> answers_;
};

}  // namespace twinfuse::compat
