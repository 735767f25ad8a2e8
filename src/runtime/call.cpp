// One forward or backward call of an Executable. Everything is validated before anything is launched.
#include <algorithm>
#include <deque>

#include "base/text.hpp"
#include "passes/exchange.hpp"
#include "runtime/audit.hpp"

namespace twinfuse::layers {
namespace {

using core::require;

bool given(const TensorView& view) { return view.data != nullptr || !view.shape.empty(); }

void require_count(std::span<const TensorView> views, const std::vector<TensorInfo>& wanted,
                   const char* field) {
  require(views.size() == wanted.size(), "The call has ", views.size(), " views in ", field,
          ", but the layer has ", wanted.size(), ".");
}

class NamedRange {
 public:
  NamedRange(core::Device& device, const std::string& name) : device_(device) {
    device.begin_range(name.c_str());
  }
  NamedRange(const NamedRange&) = delete;
  NamedRange& operator=(const NamedRange&) = delete;
  ~NamedRange() { device_.end_range(); }

 private:
  core::Device& device_;
};

}  // namespace

// What ForwardArgs and BackwardArgs have in common.
struct Request {
  std::span<const TensorView> parameters = {};
  BufferView saved = {};
  BufferView workspace = {};
  Stream stream = nullptr;
  bool check = false;
  bool keep_running_statistics = false;
  bool accumulate = false;
  const std::function<void(std::size_t)>* on_gradient = nullptr;
  const AllReduce* all_reduce = nullptr;
  const Executable::Tracer* tracer = nullptr;
  const ForwardArgs* forward = nullptr;  // The one that this stands for.
  const BackwardArgs* backward = nullptr;
};

class Executable::Call {
 public:
  Call(const Executable& plan, const Pass& pass, const Request& request)
      : plan_(plan),
        pass_(pass),
        request_(request),
        layout_(request.backward == nullptr || request.backward->single_backward ? plan.frugal_
                                                                                 : plan.lasting_),
        engine_(*plan.engine_),
        device_(*engine_.platform.device),
        scope_(device_),
        needed_(plan.planned_.lowered.program.tensor_bytes.size()),
        addresses_(needed_.size()),
        bound_(pass.externals.size()) {
    require(request_.parameters.size() == plan.parameters_.size(), "The call has ",
            request_.parameters.size(), " parameters, but the layer has ", plan.parameters_.size(),
            ", running statistics included.");
    require(!request_.check || !device_.is_capturing(request_.stream),
            "A checked call allocates and synchronizes, so it cannot be captured. Run the steps for which "
            "check_due() is true outside the CUDA graph.");
    check_buffer("saved buffer", request_.saved, layout_.saved_bytes, device_);
    check_buffer("workspace", request_.workspace, layout_.dense_bytes, device_);
    for (const auto& [tensor, place] : layout_.internals) addresses_[tensor] = at(place);
    find_live_instructions();
    bind_externals();
  }

  void run() {
    if (plan_.planned_.instructions.empty()) return clear_gradients();
    engine_.checker.ranges().collect();
    if (request_.check) begin_check();
    const std::vector<bool> forks = choose_forks();
    const std::unique_ptr<core::SideStream> side =
        std::ranges::count(forks, true) > 0 ? device_.side_stream(request_.stream) : nullptr;
    std::deque<std::size_t> open;  // Forked, and not joined yet.
    std::size_t announced = pass_.begin;
    for (std::size_t i = pass_.begin; i < pass_.end; ++i) {
      enter(i);
      if (side && forks[i]) {
        side->fork([this, i](Stream stream) { execute(i, stream); });
        open.push_back(i);
      } else {
        execute(i, request_.stream);
      }
      for (; !open.empty() && plan_.joins_[open.front()] <= i + 1; open.pop_front()) side->join();
      if (plan_.settings_.synchronized) {
        if (op_of(i).is_exchange() || i + 1 == pass_.end)
          announce_sorted(std::exchange(announced, i + 1), i + 1);
        continue;
      }
      // Gradients wait their turn behind an open fork, so that their order is the same with and without one.
      for (; announced < (open.empty() ? i + 1 : open.front()); ++announced) {
        for (const std::size_t external : pass_.leaving[announced]) announce(external);
      }
    }
  }

 private:
  // How this call uses one of the pass's externals.
  struct Bound {
    bool written = false;
    void* staging = nullptr;  // Null if the ops use the caller's own memory.
    TensorView view = {};     // The caller's, if it is staged.
  };

  const core::Op& op_of(std::size_t i) const { return plan_.planned_.instructions[i].kernel->op; }

  void* at(const Place& place) const {
    return core::advance(place.in_saved ? request_.saved.data : request_.workspace.data, place.offset);
  }

  const TensorView& view_of(const External& external) const {
    return plan_.view_of(external, request_.forward, request_.backward);
  }

  static bool is_parameter_gradient(const External& external) {
    return external.role == Role::kGradient && !external.slot.activation;
  }

  // In backward, an instruction runs only if a gradient that was asked for depends on it.
  void find_live_instructions() {
    const bool forward = &pass_ == &plan_.forward_;
    for (const External& external : pass_.externals) {
      needed_[external.tensor] = forward ? external.role == Role::kOutput || external.first >= 0
                                         : external.role == Role::kGradient && given(view_of(external));
    }
    live_.assign(pass_.end, forward);
    if (forward) return;
    for (std::size_t i = pass_.end; i-- > pass_.begin;) {
      live_[i] = std::ranges::any_of(plan_.writes_[i], [&](TensorId tensor) { return needed_[tensor]; });
      if (!live_[i]) continue;
      for (const TensorId tensor : plan_.reads_[i]) needed_[tensor] = true;
    }
  }

  // A fork costs host time, so it needs work on the caller's stream to overlap with.
  std::vector<bool> choose_forks() const {
    std::vector<bool> forks(pass_.end);
    if (request_.check || request_.tracer != nullptr) return forks;
    std::size_t next_unforked = pass_.end;
    for (std::size_t i = pass_.end; i-- > pass_.begin;) {
      if (!live_[i]) continue;
      forks[i] = next_unforked < plan_.joins_[i];
      if (!forks[i]) next_unforked = i;
    }
    return forks;
  }

  void bind_externals() {
    static const std::string kSaved = "the saved buffer", kWorkspace = "the workspace";
    std::vector<Region> regions;
    regions.reserve(pass_.externals.size() + 2);
    regions.push_back({&kSaved, request_.saved.data, layout_.saved_bytes, true});
    std::size_t workspace_bytes = layout_.dense_bytes;
    QuickCheck quick(device_);
    for (std::size_t i = 0; i < pass_.externals.size(); ++i) {
      const External& external = pass_.externals[i];
      const Place& staging =
          (request_.forward != nullptr ? layout_.forward_staging : layout_.backward_staging)[i];
      if (!needed_[external.tensor] || (external.role == Role::kGradient && !given(view_of(external)))) {
        addresses_[external.tensor] = external.skippable ? nullptr : at(staging);
        continue;
      }
      const Slot& slot = external.slot;
      const bool keep = external.role == Role::kParameter && request_.keep_running_statistics;
      const bool written = external.written && !keep;
      const TensorView& view = view_of(external);
      const bool as_planned = quick.passes(slot, view);
      Bound& bound = bound_[i];
      bound.written = written;
      if (!as_planned) bound.view = checked_view(slot, view, written, device_);
      require(external.first >= 0 || plan_.planned_.instructions.empty(), "The call asks for ", slot.name,
              ", but the plan was made with frozen_bn_gradients off.");
      if (external.first < 0) continue;
      regions.push_back(
          {&slot.name, view.data, as_planned ? slot.bytes() : solid_bytes(bound.view), written});
      const bool staged = !(as_planned || is_direct(slot, bound.view)) || (external.written && keep) ||
                          (request_.accumulate && is_parameter_gradient(external));
      if (staged) bound.staging = at(staging);
      if (staged && as_planned) bound.view = view;
      addresses_[external.tensor] = staged ? bound.staging : view.data;
      if (staged && !staging.in_saved && staging.offset >= layout_.dense_bytes) {
        workspace_bytes = layout_.any_bytes;
        require(request_.workspace.bytes >= workspace_bytes, "The tensor ", slot.name,
                " is not dense NHWC with a 16-byte aligned pointer, so it is converted through the "
                "workspace. That has ",
                request_.workspace.bytes, " bytes, and needs workspace_bytes(Layouts::kAny), which is ",
                plan_.workspace_bytes(Layouts::kAny), ".");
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

  void begin_check() {
    std::vector<const compat::Instruction*> live;
    for (std::size_t i = pass_.begin; i < pass_.end; ++i) {
      if (live_[i] && needs_backend(op_of(i))) live.push_back(&plan_.planned_.instructions[i]);
    }
    check_.emplace(engine_.checker, live, request_.stream);
    if (request_.forward != nullptr) plan_.mismatched_ = false;
    // The wiring never changes, so after the first step, which audits everything, the passes of the regions
    // take turns.
    const bool forward = request_.forward != nullptr;
    const std::size_t step = (forward ? plan_.checked_forwards_ : plan_.checked_backwards_)++;
    for (std::size_t i = 0; i < plan_.regions_.size(); ++i) {
      if (step > 0 && (step - 1) % (2 * plan_.regions_.size()) != 2 * i + (forward ? 0 : 1)) continue;
      audits_.emplace_back(plan_, plan_.regions_[i],
                           Audit::Live{request_.forward, request_.backward, &addresses_, &live_, &needed_});
    }
  }

  void audit_after(std::size_t i, const compat::SaveReplay& save) {
    if (check_->has_mismatched()) plan_.mismatched_ = true;
    if (plan_.mismatched_) audits_.clear();  // They would only say so again.
    for (Audit& audit : audits_) audit.after(i, save);
    audits_.remove_if([&](const Audit& audit) { return audit.is_over(i); });
  }

  // What the ops see of a staged external.
  TensorView staged_view(std::size_t external) const {
    TensorView view = pass_.externals[external].slot.dense;
    view.data = bound_[external].staging;
    return view;
  }

  // Converts the staged tensors that instruction i is the first to read.
  void enter(std::size_t i) const {
    for (const std::size_t external : pass_.entering[i]) {
      if (bound_[external].staging == nullptr) continue;
      device_.convert(conversion(bound_[external].view, staged_view(external)), request_.stream);
      trace({i, &pass_.externals[external].slot, bound_[external].view.dtype});
    }
  }

  // Runs instruction i, and converts back the staged results that it is the last to use.
  void execute(std::size_t i, Stream stream) {
    if (live_[i]) {
      const NamedRange range(device_, plan_.range_names_[i]);
      const compat::Instruction& instruction = plan_.planned_.instructions[i];
      const core::Args args = instruction.args(addresses_);
      if (op_of(i).is_exchange()) {
        run_exchange(op_of(i), args, instruction.workspace_in(addresses_), *request_.all_reduce, device_,
                     stream, instruction.guard);
      } else if (!needs_backend(op_of(i)) || plan_.settings_.plain) {
        instruction.kernel->plan->run(args, instruction.workspace_in(addresses_), stream);
      } else if (check_) {
        const compat::SaveReplay save = [&](const Mismatch& mismatch) { return save_replay(i, mismatch); };
        check_->run(instruction, args, instruction.workspace_in(addresses_), save);
        audit_after(i, save);
      } else {
        engine_.checker.launch(instruction, args, instruction.workspace_in(addresses_), stream);
      }
      trace({.instruction = i, .op = &op_of(i), .args = &args});
    }
    for (const std::size_t external : pass_.leaving[i]) {
      const Bound& bound = bound_[external];
      if (!bound.written || bound.staging == nullptr) continue;
      core::Conversion back = conversion(staged_view(external), bound.view);
      back.accumulate = request_.accumulate && is_parameter_gradient(pass_.externals[external]);
      device_.convert(back, stream);
      trace({i, &pass_.externals[external].slot, bound.view.dtype});
    }
  }

  void trace(const Part& part) const {
    if (request_.tracer != nullptr) (*request_.tracer)(part);
  }

  void announce(std::size_t index) const {
    const External& external = pass_.externals[index];
    if (request_.on_gradient != nullptr && is_parameter_gradient(external) && given(view_of(external)))
      (*request_.on_gradient)(external.index);
  }

  // The gradients that instructions `first` to `end` finish, the last parameter first. Which ones lie between
  // two exchanges is the same in every schedule, so all ranks interleave their two hooks alike.
  void announce_sorted(std::size_t first, std::size_t end) const {
    if (request_.on_gradient == nullptr) return;
    std::vector<std::size_t> finished;
    for (std::size_t i = first; i < end; ++i)
      finished.insert(finished.end(), pass_.leaving[i].begin(), pass_.leaving[i].end());
    std::ranges::sort(finished, std::greater());
    for (const std::size_t external : finished) announce(external);
  }

  // The backward pass of an empty batch.
  void clear_gradients() const {
    for (std::size_t i = 0; i < pass_.externals.size(); ++i) {
      const External& external = pass_.externals[i];
      if (!is_parameter_gradient(external) || !given(view_of(external))) continue;
      const TensorView& dense = external.slot.dense;
      device_.fill(request_.workspace.data, 0, sizeof(double), request_.stream);
      core::Conversion zeros =
          conversion({request_.workspace.data, dense.dtype, dense.shape, Shape(dense.shape.size(), 0)},
                     view_of(external));
      zeros.accumulate = request_.accumulate;
      device_.convert(zeros, request_.stream);
      announce(i);
    }
  }

  const Executable& plan_;
  const Pass& pass_;
  Request request_;
  const Layout& layout_;
  compat::Engine& engine_;
  core::Device& device_;
  core::Device::Scope scope_;
  std::vector<bool> needed_;      // For each tensor.
  std::vector<void*> addresses_;  // For each tensor.
  std::vector<bool> live_;        // For each instruction.
  std::vector<Bound> bound_;      // For each external.
  std::optional<compat::Checker::Pass> check_;
  std::list<Audit> audits_;
};

void Executable::forward(const ForwardArgs& args, const AllReduce& all_reduce, const Tracer* tracer) const {
  require(network_.has_residual() || !given(args.z), "The call has a z, but the layer takes no residual.");
  require_count(args.more_inputs, more_inputs_, "more_inputs");
  require_count(args.more_outputs, more_outputs_, "more_outputs");
  Call(*this, forward_,
       {.parameters = args.parameters,
        .saved = args.saved,
        .workspace = args.workspace,
        .stream = args.stream,
        .check = args.check,
        .keep_running_statistics = !args.update_running_statistics,
        .all_reduce = &all_reduce,
        .tracer = tracer,
        .forward = &args})
      .run();
}

void Executable::backward(const BackwardArgs& args, const AllReduce& all_reduce, const Tracer* tracer) const {
  require(settings_.backward,
          "A norm of this layer is in eval mode, which has no backward pass. Use frozen mode.");
  require(settings_.input_gradient || !given(args.dx),
          "The call asks for dx, but the plan was made with input_gradient off.");
  require(network_.has_residual() || !given(args.dz),
          "The call asks for dz, but the layer takes no residual.");
  require(args.gradients.empty() || args.gradients.size() == parameters_.size(), "The call has ",
          args.gradients.size(), " gradients, but the layer has ", parameters_.size(),
          " parameters. Give a default view for each one that is not wanted.");
  require_count(args.more_output_gradients, more_outputs_, "more_output_gradients");
  if (!args.more_inputs.empty()) require_count(args.more_inputs, more_inputs_, "more_inputs");
  if (!args.more_outputs.empty()) require_count(args.more_outputs, more_outputs_, "more_outputs");
  if (!args.more_input_gradients.empty())
    require_count(args.more_input_gradients, more_inputs_, "more_input_gradients");
  for (std::size_t i = 0; i < args.more_input_gradients.size(); ++i) {
    require(more_inputs_[i].has_gradient || !given(args.more_input_gradients[i]),
            "The call asks for the gradient of ", more_inputs_[i].name,
            ", but that input was declared without one.");
  }
  Call(*this, backward_,
       {.parameters = args.parameters,
        .saved = args.saved,
        .workspace = args.workspace,
        .stream = args.stream,
        .check = args.check,
        .accumulate = args.accumulate,
        .on_gradient = args.on_gradient ? &args.on_gradient : nullptr,
        .all_reduce = &all_reduce,
        .tracer = tracer,
        .backward = &args})
      .run();
}

}  // namespace twinfuse::layers
