#include "properties/seed_check.hpp"

#include "core/text.hpp"
#include "properties/random_spec.hpp"
#include "twinfuse/verify.hpp"

namespace twinfuse::test {
namespace {

using core::text;

std::string findings(const BackendCheck& check) {
  std::string out;
  for (const TensorError& row : check.tensors) {
    if (row.passed) continue;
    out += text(out.empty() ? "" : "\n", row.tensor, ": error ", row.error, ", plain ", row.plain_error,
                ", limit ", row.limit);
  }
  if (check.ops.mismatches > 0) out += text(out.empty() ? "" : "\n", check.ops);
  return out;
}

}  // namespace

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
  options.compare_ops = compare_ops_ || !context.on_gpu();
  try {
    const Spec spec = parse_spec(random_spec(task.seed));
    const LayerCheck check = check_layer(spec, generate_inputs(spec, task.seed), options);
    return check.passed ? Result{} : Result{Outcome::kWrong, findings(check.backends.front())};
  } catch (const Error& error) {
    return {error.code() == ErrorCode::kDevice ? Outcome::kCrashed : Outcome::kRefused, error.what()};
  } catch (const std::exception& error) {
    return {Outcome::kCrashed, text("An exception that is not a twinfuse::Error: ", error.what())};
  }
}

}  // namespace twinfuse::test
