// Judges the outputs of one run of an op.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "compat/platform.hpp"
#include "compat/scratch.hpp"

namespace twinfuse::compat {

// The first output that failed, or else the one that came closest.
struct Finding {
  core::Port port = core::Port::kY;
  Shape shape = {};
  core::Tally tally = {};
  bool judged = false;  // False if no output had anything finite to compare.
  core::Against against = core::Against::kDefinition;

  bool failed() const { return !(tally.share() <= 1); }
  std::string tensor() const;
  Shape index() const;
  // Such as "y[0, 7, 3, 1] is 0.5 where 0.25 is right".
  std::string sentence() const;
};

class Comparator {
 public:
  Comparator(const Platform& platform, Stream stream)
      : platform_(platform), stream_(stream), scratch_(platform.device), gathered_(platform.device) {}

  // Waits for the stream, once. A convolution is held against its definition at samples, which include the
  // element that `focus` names. Two runs may round the values that they sum differently, so an exact run's
  // sums are held against the definition too.
  Finding compare(core::Problem problem, core::Against against, const std::optional<Finding>& focus = {});
  // Brief comparisons look at fewer samples, and at samples only of any large tensor. Against::kItself still
  // sees all.
  void set_brief(bool brief) { brief_ = brief; }
  // Waits for the stream.
  core::Tally compare(const core::Difference& difference);
  bool inputs_are_finite(const core::Op& op, const core::Args& inputs);

 private:
  // Device memory for one comparison.
  struct Room {
    core::ChannelSums* sums;  // Zeroed.
    core::Tally* results;
    core::Tally* workspace;
  };

  // With copies in place of its slices.
  core::Problem dense(core::Problem problem);
  Finding compare_member(core::Problem problem, core::Against against, const std::optional<Finding>& focus);
  Room make_room(std::size_t scans, std::int64_t sums);
  std::int64_t sample_count(const core::Op& op) const;
  void take_sums(core::Problem& problem, core::ChannelSums* sums);
  void measure_factors(core::Scan& scan, const Room& room);
  std::vector<core::Tally> tally(const std::vector<core::Scan>& scans, const Room& room);

  const Platform& platform_;
  Stream stream_;
  Scratch scratch_, gathered_;
  bool brief_ = false;
};

}  // namespace twinfuse::compat
