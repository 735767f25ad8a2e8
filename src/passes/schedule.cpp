#include "passes/schedule.hpp"

#include <algorithm>
#include <array>

#include "base/numeric.hpp"
#include "base/text.hpp"

namespace twinfuse::layers {
namespace {

using core::Gate;

template <class Enum>
std::vector<int> numbers(const std::vector<Enum>& options) {
  std::vector<int> result;
  result.reserve(options.size());
  for (const Enum option : options) result.push_back(static_cast<int>(option));
  return result;
}

std::vector<Form> forms(bool training, bool epilogue, bool last, DType dtype, bool mixed, bool synchronized) {
  std::vector<Form> result{Form::kCentred};
  if (training && !mixed && core::is_16_bit(dtype)) result.push_back(Form::kRawSums);
  if (training && !mixed && dtype == DType::kF16) result.push_back(Form::kHalfScale);
  if (!last) result.push_back(Form::kFolded);
  if (training && !synchronized) result.push_back(Form::kNorm);
  if (epilogue) result.push_back(Form::kEpilogue);
  return result;
}

bool trains(const core::Unit& unit) { return unit.bn.mode == Mode::kTrain; }

// The batch norm before the last convolution has to train too, since its bias gives the pivots.
bool suits_gram(const core::LayerSpec& layer, DType dtype) {
  return layer.kind == core::LayerKind::kBottleneck && dtype != DType::kF32 &&
         std::ranges::all_of(layer.units, trains) && (!layer.projection || trains(*layer.projection));
}

std::vector<Gate> last_gates(const core::LayerSpec& layer, bool backward, bool synchronized) {
  if (!layer.relu || !backward) return {Gate::kNone};
  // With a shortcut, the ReLU's input does not follow from the batch norm's alone.
  if (!layer.identity && !layer.residual && !layer.projection) return {Gate::kRecompute};
  // cudnnFusedOps' packing serves its whole batch norm gradient, which has no place for an exchange.
  if (synchronized && trains(layer.units.back())) return {Gate::kBits};
  return {Gate::kBits, Gate::kLegacyWords};
}

}  // namespace

Schedule::Schedule(const core::LayerSpec& layer, DType dtype, bool backward, bool mixed, bool synchronized)
    : units_(layer.units.size()) {
  for (std::size_t i = 0; i < units_; ++i) {
    const bool last = i + 1 == units_;
    // A projection shares the last unit's tail, and so its form.
    const core::Unit &unit = layer.units[i], &partner = last && layer.projection ? *layer.projection : unit;
    const bool epilogue = unit.has_conv() && !trains(unit) && !trains(partner);
    options_.push_back(
        numbers(forms(trains(unit) && trains(partner), epilogue, last, dtype, mixed, synchronized)));
  }
  if (mixed && !synchronized && suits_gram(layer, dtype))
    options_.back().push_back(static_cast<int>(Form::kGram));
  for (std::size_t i = 0; i + 1 < units_; ++i) {
    options_.push_back(backward && trains(layer.units[i]) ? std::vector{0, 1} : std::vector{0});
  }
  options_.push_back(numbers(last_gates(layer, backward, synchronized)));
  for (const std::vector<int>& options : options_) values_.push_back(options.front());
}

Form Schedule::form(std::size_t unit) const {
  const auto chosen = static_cast<Form>(values_[unit]);
  if (unit + 1 == units_) return chosen;
  const auto next = static_cast<Form>(values_[unit + 1]);
  if (next == Form::kGram) return Form::kCentred;  // Its input comes from a centred tail.
  // No convolution has both a prologue and an epilogue.
  return chosen == Form::kFolded && next == Form::kEpilogue ? Form::kCentred : chosen;
}

// A convolution writes only plain bits, and after a frozen epilogue backward takes them from y.
Gate Schedule::last_gate() const {
  const auto chosen = static_cast<Gate>(values_.back());
  const Form last = form(units_ - 1);
  return chosen != Gate::kNone && (last == Form::kEpilogue || last == Form::kGram) ? Gate::kBits : chosen;
}

std::vector<Schedule> Schedule::variants(std::size_t knob) const {
  std::vector<Schedule> result;
  for (const int option : options_[knob]) {
    if (option == values_[knob]) continue;
    result.push_back(*this);
    result.back().values_[knob] = option;
  }
  return result;
}

bool Schedule::set_values(const std::vector<int>& values) {
  const auto allowed = [](const std::vector<int>& options, int value) {
    return std::ranges::count(options, value) > 0;
  };
  if (!std::ranges::equal(options_, values, allowed)) return false;
  values_ = values;
  return true;
}

std::string Schedule::describe(const core::LayerSpec& layer) const {
  static constexpr std::array kForms{"from centred statistics",
                                     "from raw sums",
                                     "from raw sums with an f16 scale",
                                     "folded into the next convolution",
                                     "as one norm op",
                                     "inside its convolution",
                                     "inside its convolution, from the Gram matrix of that one's input"};
  std::string out;
  for (std::size_t i = 0; i < units_; ++i) {
    const bool running = layer.units[i].bn.mode != Mode::kTrain && form(i) == Form::kCentred;
    out +=
        core::text(i > 0 ? "; " : "", layer.units[i].bn_name, " ",
                   running ? "from running statistics" : kForms.at(static_cast<std::size_t>(form(i))),
                   i + 1 < units_ && sums_in_data_grad(i) ? ", its gradient sums in the data gradient" : "");
  }
  return out + (last_gate() == Gate::kLegacyWords ? "; the mask in cudnnFusedOps' packing" : "");
}

}  // namespace twinfuse::layers
