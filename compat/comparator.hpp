// Judges the outputs of one run of an op.
#pragma once

#include <optional>
#include <string>

#include "compat/platform.hpp"
#include "compat/scratch.hpp"

namespace twinfuse::compat {

// The first output that failed, or else the one that came closest.
struct Finding {
  core::Port port = core::Port::kY;
  Shape shape = {};
  core::Tally tally = {};
  bool judged = false;  // False if no output had anything finite to compare.

  bool failed() const { return !(tally.share() <= 1); }
  std::string tensor() const;
  Shape index() const;
  // Such as "y[0, 7, 3, 1] is 0.5 where 0.25 is right".
  std::string sentence() const;
};

class Comparator {
 public:
  Comparator(const Platform& platform, Stream stream)
      : platform_(platform), stream_(stream), sums_(platform.device) {}

  // A convolution is held against its definition at samples, which include the element that `focus` names.
  Finding compare(core::Problem problem, core::Against against, const std::optional<Finding>& focus = {});
  // Brief comparisons look at fewer samples, and at samples only of any large tensor. Against::kItself still
  // sees all.
  void set_brief(bool brief) { brief_ = brief; }
  bool inputs_are_finite(const core::Op& op, const core::Args& inputs);

 private:
  core::Tally measure(const core::Problem& problem, const core::PortInfo& input);
  void take_sums(core::Problem& problem);
  double typical_term_size(const core::Problem& problem);
  core::Tally tally(core::Scan scan, std::int64_t focus);

  const Platform& platform_;
  Stream stream_;
  Scratch sums_;
  bool brief_ = false;
};

}  // namespace twinfuse::compat
