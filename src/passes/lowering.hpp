// Layers written as ops.
#pragma once

#include <functional>
#include <map>
#include <string>

#include "ops/program.hpp"
#include "passes/schedule.hpp"

namespace twinfuse::layers {

using core::kNoTensor;
using core::TensorId;

struct Settings {
  DType dtype = DType::kF32;
  bool tf32 = false;  // Only ever set for f32.
  bool backward = true;
  bool input_gradient = true;
  bool frozen_bn_gradients = true;
  bool mixed = false;  // The backends may be mixed, which opens the schedules and junctions that cuDNN lacks.
  bool synchronized = false;  // Batch norms in train mode exchange their sums with other ranks.
  // For a run that others are compared with: nothing is fused, and every decision is saved as a mask or an
  // argmax, where another run's can replace it.
  bool plain = false;
};

// Where the backward pass finds the decisions of one ReLU or max pool. Every schedule has the same ones, in
// order.
struct Decider {
  core::Op op;  // kMaxPool; or kReluGrad, whose gate is Gate::kNone if the signs of y decide.
  core::Binding tensors;
  std::size_t member = 0;
};

// One layer of core::flatten, within the program.
struct Member {
  core::LayerSpec spec;
  std::string path;
  Shape input;
  TensorId x = kNoTensor, dy = kNoTensor;
  std::size_t first_parameter = 0, parameter_count = 0;
  bool joined = false;    // A junction has done away with x or with its gradient.
  bool dy_gated = false;  // A junction has passed dy through the member's last ReLU already.
};

// A layer as one program, with the tensors that the caller owns. Those that it lacks are kNoTensor.
struct Lowered {
  core::Program program;
  std::size_t forward_steps = 0;  // The backward pass follows them.
  TensorId x = kNoTensor, z = kNoTensor, y = kNoTensor, dy = kNoTensor, dx = kNoTensor, dz = kNoTensor;
  std::vector<TensorId> parameters;  // Both in the order of core::parameters.
  std::vector<TensorId> gradients;
  std::vector<Member> members;
  std::vector<std::size_t> member_of_step;
  std::vector<Decider> deciders;  // None without a backward pass.
};

// The type in which ops take a parameter, and give its gradient.
DType working_dtype(const ParameterInfo& parameter, DType activations);

// `schedules` has one entry for each layer of core::flatten(spec) that has units.
Lowered lower(const core::LayerSpec& spec, const Shape& input, const Settings& settings,
              const std::vector<Schedule>& schedules);

std::vector<Schedule> plain_schedules(const core::LayerSpec& spec, const Settings& settings);

// What writing one layer needs.
struct Site {
  core::Program& program;
  std::vector<Decider>& deciders;
  const Settings& settings;
  const core::LayerSpec& layer;
  std::string path;
  Shape input;
  // By their full names.
  const std::map<std::string, TensorId>& parameters;
  const std::map<std::string, TensorId>& gradients;

  TensorId parameter(const std::string& name) const;
  TensorId gradient(const std::string& name) const;
  // What reports call the layer: its path, or `kind` if it has none.
  std::string label(const char* kind) const { return path.empty() ? kind : path; }
};

struct Gradients {
  TensorId dy;
  TensorId dx;  // kNoTensor if nothing needs it.
  TensorId dz;
};

// Writing a layer's forward pass returns the function that writes its backward pass.
using Backward = std::function<void(const Gradients&)>;

// For every layer that has units.
Backward write_block(const Site& site, const Schedule& schedule, TensorId x, TensorId z, TensorId y);
// For all the rest.
Backward write_simple(const Site& site, TensorId x, TensorId z, TensorId y);

}  // namespace twinfuse::layers
