#include <algorithm>

#include "base/numeric.hpp"
#include "base/text.hpp"
#include "io/host_tensor.hpp"
#include "twinfuse/replay.hpp"
#include "verify/layer_inputs.hpp"
#include "verify/layer_judge.hpp"

namespace twinfuse {
namespace {

constexpr const char* kResultsBackendKey = "twinfuse.results.backend";
constexpr const char* kResultsDeviceKey = "twinfuse.results.device";

std::string metadata(const TensorFile& file, const std::string& key) {
  return file.metadata.contains(key) ? file.metadata.at(key) : "";
}

bool names_result(const std::string& name) {
  return name == "y" || name == "dx" || name == "dz" || name.starts_with(api::kGradientPrefix) ||
         name.starts_with(api::kUpdatedPrefix);
}

// The results that `file` holds besides its `inputs`, under the names that they have in `right`.
TensorFile stored_results(const TensorFile& file, const TensorFile& inputs, const TensorFile& right) {
  const auto without_ones = [](Shape shape) {
    std::erase(shape, 1);
    return shape;
  };
  TensorFile stored;
  for (const auto& [name, tensor] : file.tensors) {
    if (!(names_result(name) || right.tensors.contains(name)) || inputs.tensors.contains(name)) continue;
    const std::string own = name.starts_with(api::kUpdatedPrefix)
                                ? name.substr(std::string_view(api::kUpdatedPrefix).size())
                                : name;
    core::require(
        right.tensors.contains(own), "The stored result '", name, "' is not one that this layer gives",
        inputs.tensors.contains("dy") ? "" : " without a 'dy'", "; correct its name or leave it out.");
    const Shape& shape = right.tensors.at(own).shape;
    core::require(without_ones(tensor.shape) == without_ones(shape), "The stored result '", name,
                  "' has the shape ", core::shape_text(tensor.shape), ", but the layer gives ",
                  core::shape_text(shape), ".");
    core::require(core::is_floating(tensor.dtype), "The stored result '", name, "' has the type ",
                  to_string(tensor.dtype), ", but results are f16, bf16, f32 or f64.");
    io::require_whole(tensor, name);
    stored.tensors[own] = tensor;
  }
  return stored;
}

// `suspect` is the backend on which a replay's mismatch happened, if there was one.
std::vector<Context> make_contexts(const LayerCheckOptions& options, const std::string& suspect) {
  const auto make = [&](BackendChoice backend) {
    ContextOptions chosen = options.context;
    chosen.backend = backend;
    chosen.on_mismatch = OnMismatch::kLog;
    return Context(chosen);
  };
  std::vector<Context> contexts;
  contexts.reserve(options.backends.size());
  for (const BackendChoice backend : options.backends) contexts.push_back(make(backend));
  if (!contexts.empty()) return contexts;

  const Context automatic = make(BackendChoice::kAuto);
  if (!automatic.on_gpu()) {
    if (!suspect.empty() && suspect != "reference" && options.context.log) {
      options.context.log(LogLevel::kWarning, core::text("The file names the ", suspect,
                                                         " backend, which cannot run here without a GPU."));
    }
    return {automatic};
  }
  contexts = {make(BackendChoice::kLegacy), make(BackendChoice::kGraph)};
  // Our own kernels cannot be asked for by name; it is auto that picks them.
  if (suspect == "auto" || suspect == "native") contexts.push_back(automatic);
  if (suspect == "reference") contexts.push_back(make(BackendChoice::kReference));
  return contexts;
}

// A context that is used again has counted its earlier checks too.
CheckSummary since(const CheckSummary& before, CheckSummary now) {
  now.comparisons -= before.comparisons;
  now.mismatches -= before.mismatches;
  now.skipped -= before.skipped;
  now.range_warnings -= before.range_warnings;
  now.regions -= before.regions;
  now.out_of_range -= before.out_of_range;
  now.first_mismatches.erase(now.first_mismatches.begin(),
                             now.first_mismatches.begin() + std::ssize(before.first_mismatches));
  for (PairCount& pair : now.pairs) {
    for (const PairCount& old : before.pairs) {
      if (old.backend != pair.backend || old.other_backend != pair.other_backend) continue;
      pair.comparisons -= old.comparisons;
      pair.convolutions -= old.convolutions;
    }
  }
  std::erase_if(now.pairs, [](const PairCount& pair) { return pair.comparisons == 0; });
  return now;
}

}  // namespace

LayerCheck check_layer(const Spec& spec, const TensorFile& inputs, const LayerCheckOptions& options) {
  core::require(spec.input.dtype != DType::kF64,
                "A check compares with f64, so the spec's dtype must be f16, bf16 or f32.");
  const TensorFile rounded = api::layer_inputs(spec, inputs);
  const std::vector<Context> contexts = options.contexts.empty()
                                            ? make_contexts(options, metadata(inputs, kReplayBackendKey))
                                            : options.contexts;
  api::LayerJudge judge(spec, rounded);
  LayerCheck check{
      .spec = to_string(spec), .passed = true, .recorded_mismatch = metadata(inputs, kReplayMismatchKey)};

  const TensorFile stored = stored_results(inputs, rounded, judge.results());
  if (!stored.tensors.empty()) {
    StoredCheck old{metadata(inputs, kResultsBackendKey), metadata(inputs, kResultsDeviceKey)};
    old.tensors = judge.judge(stored, spec.tf32 && old.backend != "reference");
    check.passed = old.passed = std::ranges::all_of(old.tensors, &TensorError::passed);
    check.stored = std::move(old);
  }

  for (const Context& context : contexts) {
    const CheckSummary before = context.check_summary();
    BackendCheck one =
        judge.judge(context, options.compare_ops, context.on_gpu() && spec.tf32 && options.context.tf32);
    one.ops = since(before, context.check_summary());
    for (TensorError& row : one.tensors) {
      if (!stored.tensors.contains(row.tensor)) continue;
      row.from_stored =
          judge.distance(row.tensor, one.results.tensors.at(row.tensor), stored.tensors.at(row.tensor));
    }
    one.passed = one.ops.mismatches == 0 && std::ranges::all_of(one.tensors, &TensorError::passed);
    check.passed = check.passed && one.passed;
    check.backends.push_back(std::move(one));
  }
  return check;
}

TensorFile with_results(TensorFile inputs, const BackendCheck& check) {
  for (const auto& [name, tensor] : check.results.tensors) {
    const bool statistic = name.ends_with("running_mean") || name.ends_with("running_var");
    inputs.tensors[statistic && !name.starts_with(api::kGradientPrefix) ? api::kUpdatedPrefix + name : name] =
        tensor;
  }
  inputs.metadata[kResultsBackendKey] = to_string(check.backend);
  inputs.metadata[kResultsDeviceKey] = check.device;
  return inputs;
}

}  // namespace twinfuse
