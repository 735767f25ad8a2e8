// One forward or backward call of an Executable. Everything is validated before anything is launched.
#include <algorithm>

#include "compat/fault.hpp"
#include "core/text.hpp"
#include "layers/executable.hpp"

namespace twinfuse::layers {
namespace {

using core::require;

bool given(const TensorView& view) { return view.data != nullptr || !view.shape.empty(); }

// What ForwardArgs and BackwardArgs have in common.
struct Request {
  std::vector<const TensorView*> activations;
  std::span<const TensorView> parameters = {};
  std::span<const TensorView> gradients = {};
  BufferView saved = {};
  BufferView workspace = {};
  Stream stream = nullptr;
  bool check = false;
  bool keep_running_statistics = false;
  bool accumulate = false;
  std::function<void(std::size_t)> on_gradient = {};
};

}  // namespace

class Executable::Call {
 public:
  Call(const Executable& plan, const Pass& pass, Request request)
      : plan_(plan),
        pass_(pass),
        request_(std::move(request)),
        engine_(*plan.engine_),
        device_(*engine_.platform.device),
        scope_(device_),
        needed_(plan.planned_.lowered.program.tensor_bytes.size()),
        addresses_(needed_.size()) {
    require(request_.parameters.size() == plan.parameters_.size(), "The call has ",
            request_.parameters.size(), " parameters, but the layer has ", plan.parameters_.size(),
            ", running statistics included.");
    require(!request_.check || !device_.is_capturing(request_.stream),
            "A checked call allocates and synchronizes, so it cannot be captured. Run the steps for which "
            "check_due() is true outside the CUDA graph.");
    check_buffer("saved buffer", request_.saved, plan.saved_bytes_, device_);
    check_buffer("workspace", request_.workspace, plan.dense_bytes_, device_);
    for (const auto& [tensor, place] : plan.internals_) addresses_[tensor] = at(place);
    find_live_instructions();
    bind_externals();
  }

  void run() {
    if (plan_.planned_.instructions.empty()) return clear_gradients();
    const std::vector<compat::Instruction>& instructions = plan_.planned_.instructions;
    std::optional<compat::Checker::Pass> check;
    if (request_.check) {
      std::vector<const compat::Instruction*> live;
      for (std::size_t i = pass_.begin; i < pass_.end; ++i) {
        if (live_[i]) live.push_back(&instructions[i]);
      }
      check.emplace(engine_.checker, live, request_.stream);
    }
    for (std::size_t i = pass_.begin; i < pass_.end; ++i) {
      for (const Bound* bound : entering_[i])
        device_.convert(conversion(bound->view, bound->dense), request_.stream);
      if (live_[i]) {
        const compat::Instruction& instruction = instructions[i];
        const core::Args args = instruction.args(addresses_);
        if (check) {
          check->run(instruction, args, instruction.workspace_in(addresses_),
                     [&](const Mismatch& mismatch) { return save_replay(i, mismatch); });
        } else {
          instruction.kernel->plan->run(args, instruction.workspace_in(addresses_), request_.stream);
          compat::plant(engine_.options.fault, instruction, args, engine_.platform, request_.stream);
        }
      }
      for (const Bound* bound : leaving_[i]) deliver(*bound);
    }
  }

 private:
  struct Bound {
    const External* external;
    TensorView view;   // The caller's.
    TensorView dense;  // What the ops see. Its data is null if that is the caller's own.
  };

  void* at(const Place& place) const {
    return core::advance(place.in_saved ? request_.saved.data : request_.workspace.data, place.offset);
  }

  const TensorView& view_of(const External& external) const {
    static const TensorView kAbsent;
    if (external.slot.activation) return *request_.activations[external.index];
    if (external.role == Role::kParameter) return request_.parameters[external.index];
    return request_.gradients.empty() ? kAbsent : request_.gradients[external.index];
  }

  static bool is_parameter_gradient(const External& external) {
    return external.role == Role::kGradient && !external.slot.activation;
  }

  // In backward, an instruction runs only if a gradient that was asked for depends on it.
  void find_live_instructions() {
    for (const External& external : pass_.externals) {
      needed_[external.tensor] =
          external.role == Role::kOutput || (external.role == Role::kGradient && given(view_of(external)));
    }
    live_.resize(pass_.end);
    for (std::size_t i = pass_.end; i-- > pass_.begin;) {
      live_[i] = &pass_ == &plan_.forward_ ||
                 std::ranges::any_of(plan_.writes_[i], [&](TensorId tensor) { return needed_[tensor]; });
      if (!live_[i]) continue;
      for (const TensorId tensor : plan_.reads_[i]) needed_[tensor] = true;
    }
  }

  void bind_externals() {
    static const std::string kSaved = "the saved buffer", kWorkspace = "the workspace";
    std::vector<Region> regions{{&kSaved, request_.saved.data, plan_.saved_bytes_, true}};
    std::size_t workspace_bytes = plan_.dense_bytes_;
    bound_.reserve(pass_.externals.size());
    entering_.resize(pass_.end);
    leaving_.resize(pass_.end);
    for (const External& external : pass_.externals) {
      if (!needed_[external.tensor] || (external.role == Role::kGradient && !given(view_of(external)))) {
        addresses_[external.tensor] = external.skippable ? nullptr : at(external.staging);
        continue;
      }
      const Slot& slot = external.slot;
      const bool keep = external.role == Role::kParameter && request_.keep_running_statistics;
      const bool written = external.written && !keep;
      Bound& bound = bound_.emplace_back(
          Bound{&external, checked_view(slot, view_of(external), written, device_), slot.dense});
      require(external.first >= 0 || plan_.planned_.instructions.empty(), "The call asks for ", slot.name,
              ", but the plan was made with frozen_bn_gradients off.");
      if (external.first < 0) continue;
      const bool direct = is_direct(slot, bound.view);
      regions.push_back({&slot.name, bound.view.data, solid_bytes(bound.view), written});
      const bool staged =
          !direct || (external.written && keep) || (request_.accumulate && is_parameter_gradient(external));
      if (staged) bound.dense.data = at(external.staging);
      addresses_[external.tensor] = staged ? bound.dense.data : bound.view.data;
      if (staged && external.read) entering_[external.first].push_back(&bound);
      if (written) leaving_[external.last].push_back(&bound);
      if (staged && !external.staging.in_saved && external.staging.offset >= plan_.dense_bytes_) {
        workspace_bytes = plan_.any_bytes_;
        require(request_.workspace.bytes >= workspace_bytes, "The tensor ", slot.name,
                " is not dense NHWC with a 16-byte aligned pointer, so it is converted through the "
                "workspace. That has ",
                request_.workspace.bytes, " bytes, and needs workspace_bytes(Layouts::kAny), which is ",
                workspace_bytes, ".");
      }
    }
    regions.push_back({&kWorkspace, request_.workspace.data, workspace_bytes, true});
    require_apart(std::move(regions));
  }

  std::string save_replay(std::size_t instruction, const Mismatch& mismatch) const {
    Replay replay = plan_.gather_replay(instruction, addresses_, request_.stream);
    replay.tensors.metadata[kReplayMismatchKey] = core::text(mismatch);
    replay.tensors.metadata[kReplayBackendKey] = to_string(engine_.platform.choice);
    return engine_.write_replay(replay, mismatch.layer);
  }

  void deliver(const Bound& bound) const {
    const bool gradient = is_parameter_gradient(*bound.external);
    if (bound.dense.data != nullptr) {
      core::Conversion back = conversion(bound.dense, bound.view);
      back.accumulate = gradient && request_.accumulate;
      device_.convert(back, request_.stream);
    }
    if (gradient && request_.on_gradient) request_.on_gradient(bound.external->index);
  }

  // The backward pass of an empty batch.
  void clear_gradients() {
    for (Bound& bound : bound_) {
      if (!is_parameter_gradient(*bound.external)) continue;
      device_.fill(request_.workspace.data, 0, sizeof(double), request_.stream);
      bound.dense.data = request_.workspace.data;
      bound.dense.strides = Shape(bound.dense.shape.size(), 0);
      deliver(bound);
    }
  }

  const Executable& plan_;
  const Pass& pass_;
  Request request_;
  compat::Engine& engine_;
  core::Device& device_;
  core::Device::Scope scope_;
  std::vector<bool> needed_;      // For each tensor.
  std::vector<void*> addresses_;  // For each tensor.
  std::vector<bool> live_;        // For each instruction, as are the two below.
  std::vector<std::vector<const Bound*>> entering_, leaving_;
  std::vector<Bound> bound_;
};

void Executable::forward(const ForwardArgs& args) const {
  require(planned_.lowered.z != kNoTensor || !given(args.z),
          "The call has a z, but the layer takes no residual.");
  Call(*this, forward_,
       {.activations = {&args.x, &args.z, &args.y},
        .parameters = args.parameters,
        .saved = args.saved,
        .workspace = args.workspace,
        .stream = args.stream,
        .check = args.check,
        .keep_running_statistics = !args.update_running_statistics})
      .run();
}

void Executable::backward(const BackwardArgs& args) const {
  require(settings_.backward,
          "A norm of this layer is in eval mode, which has no backward pass. Use frozen mode.");
  require(settings_.input_gradient || !given(args.dx),
          "The call asks for dx, but the plan was made with input_gradient off.");
  require(planned_.lowered.dz != kNoTensor || !given(args.dz),
          "The call asks for dz, but the layer takes no residual.");
  require(args.gradients.empty() || args.gradients.size() == parameters_.size(), "The call has ",
          args.gradients.size(), " gradients, but the layer has ", parameters_.size(),
          " parameters. Give a default view for each one that is not wanted.");
  Call(*this, backward_,
       {.activations = {&args.x, &args.dy, &args.dx, &args.dz, &args.y},
        .parameters = args.parameters,
        .gradients = args.gradients,
        .saved = args.saved,
        .workspace = args.workspace,
        .stream = args.stream,
        .check = args.check,
        .accumulate = args.accumulate,
        .on_gradient = args.on_gradient})
      .run();
}

}  // namespace twinfuse::layers
