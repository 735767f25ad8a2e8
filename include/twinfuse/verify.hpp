// Running a layer on host tensors, and comparing backends on it: `twinfuse run` and `twinfuse check`.
#pragma once

#include <cstdint>
#include <iosfwd>
#include <string>
#include <vector>

#include "twinfuse/context.hpp"
#include "twinfuse/spec.hpp"
#include "twinfuse/tensor_file.hpp"

namespace twinfuse {

// Random x, dy, z if the layer takes one, and parameters. No dy if the layer has no backward pass.
TensorFile generate_inputs(const Spec& spec, std::uint64_t seed = 0);

// Forward, and backward if `inputs` has dy. Gives y, dx, dz, grad.<parameter> and the updated running
// statistics, in f32 (f64 for an f64 spec). `check` compares each op as a checked training step does.
TensorFile run_layer(const Context& context, const Spec& spec, const TensorFile& inputs, bool check = false);

// One result tensor of one backend against the f64 oracle. Errors are relative norms.
struct TensorError {
  std::string tensor;
  double error = 0;
  double plain_error = 0;  // Of the unfused computation in the same type.
  double limit = 0;
  bool passed = false;
};

struct BackendCheck {
  BackendChoice backend = BackendChoice::kAuto;
  std::string device;
  CheckSummary ops;  // Op by op, against the other API or the oracle.
  std::vector<TensorError> tensors;
  bool passed = false;
};

struct LayerCheck {
  std::string spec;
  std::vector<BackendCheck> backends;
  bool passed = false;
};

struct LayerCheckOptions {
  std::vector<BackendChoice> backends = {};  // Empty is legacy and graph, or reference without a GPU.
  ContextOptions context = {};               // Its backend and on_mismatch are not used.
};

LayerCheck check_layer(const Spec& spec, const TensorFile& inputs, const LayerCheckOptions& options = {});

std::ostream& operator<<(std::ostream& out, const LayerCheck& check);
std::string to_json(const LayerCheck& check);

}  // namespace twinfuse
