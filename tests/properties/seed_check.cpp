#include "properties/seed_check.hpp"

#include <cmath>

#include "base/text.hpp"
#include "properties/random_spec.hpp"

namespace twinfuse::test {
namespace {

using core::text;

std::string findings(const BackendCheck& check) {
  std::string out;
  for (const TensorError& row : check.tensors) {
    // Beyond their range, cuDNN's forms promise only a warning and finite results. And a result that
    // overflows in the plain computation too is the data's doing.
    const bool warned = check.ops.range_warnings > 0 && std::isfinite(row.error);
    if (row.passed || warned || !std::isfinite(row.plain_error)) continue;
    out += text(out.empty() ? "" : "\n", row.tensor, ": error ", row.error, ", plain ", row.plain_error,
                ", limit ", row.limit);
  }
  for (const Mismatch& each : check.ops.first_mismatches) out += text(out.empty() ? "" : "\n", each);
  // A context keeps its first hundred only.
  if (check.ops.mismatches > 0) out += text(out.empty() ? "" : "\n", check.ops);
  return out;
}

}  // namespace

InputKind input_kind(std::uint64_t seed) {
  return seed % 2 == 0 ? InputKind::kNoise : static_cast<InputKind>(1 + seed / 2 % 3);
}

const Context& SeedChecker::context_of(BackendChoice backend) {
  if (!contexts_.contains(backend)) {
    const Context context({.backend = backend,
                           .tune = false,
                           .on_mismatch = OnMismatch::kLog,
                           .cache_directory = "",
                           .fault = fault_});
    core::require(context.backend() == backend, "The ", to_string(backend),
                  " backend found no GPU, and would run on ", context.device_description(),
                  ". Ask for the reference backend instead.");
    contexts_.emplace(backend, context);
  }
  return contexts_.at(backend);
}

Result SeedChecker::operator()(const Task& task) {
  const Context& context = context_of(task.backend);
  LayerCheckOptions options;
  options.contexts = {context};
  try {
    const Spec spec = parse_spec(random_spec(task.seed));
    const LayerCheck check =
        check_layer(spec, generate_inputs_of_kind(spec, task.seed, input_kind(task.seed)), options);
    const std::string found = findings(check.backends.front());
    return found.empty() ? Result{} : Result{Outcome::kWrong, found};
  } catch (const Error& error) {
    return {error.code() == ErrorCode::kDevice ? Outcome::kCrashed : Outcome::kRefused, error.what()};
  } catch (const std::exception& error) {
    return {Outcome::kCrashed, text("An exception that is not a twinfuse::Error: ", error.what())};
  }
}

}  // namespace twinfuse::test
