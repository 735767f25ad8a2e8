// Running a layer on host tensors, and comparing backends on it: `twinfuse run` and `twinfuse check`.
#pragma once

#include <cstdint>
#include <iosfwd>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "twinfuse/context.hpp"
#include "twinfuse/spec.hpp"
#include "twinfuse/tensor_file.hpp"

#pragma GCC visibility push(default)
namespace twinfuse {

// Random x, dy, z if the layer takes one, and parameters. No dy if the layer has no backward pass.
TensorFile generate_inputs(const Spec& spec, std::uint64_t seed = 0);

// What x and dy hold. On all but noise, dy has a mean in each image.
enum class InputKind {
  kNoise,
  kFlat,      // One value for each channel, but for a patch of noise.
  kConstant,  // One value everywhere; for some seeds, zero.
  kHarsh,     // Large means and outliers, and a dy so small that f16 barely holds it.
};

std::string_view to_string(InputKind kind);
InputKind parse_input_kind(std::string_view text);
TensorFile generate_inputs_of_kind(const Spec& spec, std::uint64_t seed, InputKind kind);

// Forward, and backward if `inputs` has dy. Gives y, dx, dz, grad.<parameter> and the updated running
// statistics, in f32 (f64 for an f64 spec). `check` compares each op as a checked training step does.
TensorFile run_layer(const Context& context, const Spec& spec, const TensorFile& inputs, bool check = false);

// One result tensor of one backend against the f64 oracle. Errors are relative norms.
struct TensorError {
  std::string tensor;
  double error = 0;
  double plain_error = 0;  // Of the CPU in the same type: the largest of the runs that were needed.
  double limit = 0;
  bool passed = false;
  std::optional<double> from_stored =
      std::nullopt;  // The difference from the stored result, if there is one.
};

struct BackendCheck {
  BackendChoice backend = BackendChoice::kAuto;
  std::string device;
  CheckSummary ops;  // Op by op, against the other API or the oracle.
  std::vector<TensorError> tensors;
  bool passed = false;
  TensorFile results = {};  // As run_layer gives them.
};

// Results that came with the inputs, against the same oracle.
struct StoredCheck {
  std::string backend;  // Both are empty if the file does not say.
  std::string device;
  std::vector<TensorError> tensors = {};
  bool passed = false;
};

struct LayerCheck {
  std::string spec;
  std::vector<BackendCheck> backends;
  bool passed = false;                 // Every backend did, and the stored results too.
  std::string recorded_mismatch = {};  // Why the inputs were saved, if a mismatch saved them.
  std::optional<StoredCheck> stored = std::nullopt;
};

struct LayerCheckOptions {
  // Empty is legacy, graph and the backend that a replay names; or reference without a GPU.
  std::vector<BackendChoice> backends = {};
  ContextOptions context = {};  // Its backend and on_mismatch are not used.
  bool compare_ops = true;      // False checks the whole layer only.
  // If not empty, these run in place of new contexts for `backends`, with their own options; of `context`,
  // only tf32 then counts, as what they may do. Of their op counts, all but the worst shares are this check's
  // alone.
  std::vector<Context> contexts = {};
};

// `inputs` may also hold results: any of y, dx, dz, grad.<parameter> and updated.<running statistic>.
LayerCheck check_layer(const Spec& spec, const TensorFile& inputs, const LayerCheckOptions& options = {});
// Adds a backend's results to its inputs under those names, and its name and device to the metadata.
TensorFile with_results(TensorFile inputs, const BackendCheck& check);

std::ostream& operator<<(std::ostream& out, const LayerCheck& check);
std::string to_json(const LayerCheck& check);

}  // namespace twinfuse
#pragma GCC visibility pop
