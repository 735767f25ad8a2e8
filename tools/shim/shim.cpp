#include "shim/shim.hpp"

#include "shim/arguments.hpp"
#include "shim/refusal.hpp"

namespace twinfuse::shim {
namespace {

// What the program's opaque pointer stands for. In legacy mode it has cuDNN's own object beside it.
template <class Handle, class Value>
struct Object {
  Value value;
  gpu::Owned<Handle> cudnn = nullptr;
};

struct Plan {
  cudnnFusedOps_t op;
  std::optional<ConstPack> constants = {};  // Once it is made.
  int device = 0;
  Outcome outcome = {};
  std::shared_ptr<PlanUse> use = nullptr;
};

using ConstObject = Object<cudnnFusedOpsConstParamPack_t, ConstPack>;
using VariantObject = Object<cudnnFusedOpsVariantParamPack_t, VariantPack>;
using PlanObject = Object<cudnnFusedOpsPlan_t, Plan>;

template <class T>
T* present(T* pointer, const char* what) {
  if (pointer == nullptr) bad_param("The ", what, " is null.");
  return pointer;
}

ConstObject& object(cudnnFusedOpsConstParamPack_t pack) {
  return *reinterpret_cast<ConstObject*>(present(pack, "const pack"));
}
VariantObject& object(cudnnFusedOpsVariantParamPack_t pack) {
  return *reinterpret_cast<VariantObject*>(present(pack, "variant pack"));
}
PlanObject& object(cudnnFusedOpsPlan_t plan) { return *reinterpret_cast<PlanObject*>(present(plan, "plan")); }

void require_same_op(cudnnFusedOps_t plan, cudnnFusedOps_t pack) {
  if (plan != pack) bad_param("The plan is for ", name(plan), ", but the pack is for ", name(pack), ".");
}

cudnnStatus_t status_of(ErrorCode code) {
  switch (code) {
    case ErrorCode::kInvalidArgument:
      return CUDNN_STATUS_BAD_PARAM;
    case ErrorCode::kUnavailable:
    case ErrorCode::kUnsupported:
      return CUDNN_STATUS_NOT_SUPPORTED;
    case ErrorCode::kOutOfMemory:
      return CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED;
    case ErrorCode::kDevice:
      return CUDNN_STATUS_EXECUTION_FAILED;
    default:
      return CUDNN_STATUS_INTERNAL_ERROR;
  }
}

// Why cuDNN may have refused a pack in which the shim finds no fault.
std::string known_limit(const core::Op& op) {
  return core::text(
      "cuDNN has no plan for ", core::describe(op),
      op.convolves_and_sums() ? "; from the H100 on it has none with statistics" : gpu::broken_rule(op),
      ". TWINFUSE_FUSEDOPS=auto runs it.");
}

}  // namespace

Shim::Shim(Settings settings, const gpu::SharedLibrary& cudnn, Machine machine, Log& log)
    : settings_(std::move(settings)), cudnn_(cudnn), machine_(std::move(machine)), log_(log) {}

template <class Body>
cudnnStatus_t Shim::guarded(const char* function, const Body& body) noexcept {
  const auto failed = [&](cudnnStatus_t status, const char* sentence) {
    const char* word = cudnn_.file.function<decltype(cudnnGetErrorString)>("cudnnGetErrorString")(status);
    log_.say(core::text(function, " returns ", word, ". ", sentence));
    return status;
  };
  try {
    try {
      body();
      return CUDNN_STATUS_SUCCESS;
    } catch (const Refusal& refusal) {
      return failed(refusal.status, refusal.what());
    } catch (const Error& error) {
      return failed(status_of(error.code()), error.what());
    } catch (const std::exception& error) {
      return failed(CUDNN_STATUS_INTERNAL_ERROR, error.what());
    }
  } catch (...) {
    return CUDNN_STATUS_INTERNAL_ERROR;  // Not even the sentence could be made.
  }
}

// In legacy mode cuDNN decides, and the shim's own verdict only explains it.
template <class Own, class Cudnn>
void Shim::either(const Own& own, const Cudnn& cudnn) {
  if (!passes_through()) return own();
  std::string fault;
  try {
    own();
  } catch (const Refusal& refusal) {
    fault = refusal.what();
  }
  const cudnnStatus_t status = cudnn();
  if (status != CUDNN_STATUS_SUCCESS)
    throw Refusal(status, fault.empty() ? "The shim finds no fault in the arguments." : fault);
  if (!fault.empty()) log_.say("cuDNN accepted a call that the shim's other modes refuse. " + fault);
}

template <class Object, class Handle, class Create, class Destroy>
void Shim::create(Handle* result, cudnnFusedOps_t op, const Create& cudnn_create,
                  const Destroy& cudnn_destroy) {
  present(result, "place for the result");
  require_known(op);
  auto made = std::make_unique<Object>(Object{{op}});
  Handle theirs = nullptr;
  either([] {}, [&] { return cudnn_create.status(&theirs, op); });
  if (theirs != nullptr) made->cudnn = gpu::own(theirs, cudnn_destroy);
  *result = reinterpret_cast<Handle>(made.release());
}

cudnnStatus_t Shim::create_const_pack(cudnnFusedOpsConstParamPack_t* pack, cudnnFusedOps_t op) noexcept {
  return guarded("cudnnCreateFusedOpsConstParamPack", [&] {
    create<ConstObject>(pack, op, cudnn_.CreateFusedOpsConstParamPack, cudnn_.DestroyFusedOpsConstParamPack);
  });
}

cudnnStatus_t Shim::destroy_const_pack(cudnnFusedOpsConstParamPack_t pack) noexcept {
  delete reinterpret_cast<ConstObject*>(pack);
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t Shim::set_constant(cudnnFusedOpsConstParamPack_t pack, ConstLabel label,
                                 const void* from) noexcept {
  return guarded("cudnnSetFusedOpsConstParamPackAttribute", [&] {
    ConstObject& held = object(pack);
    either([&] { held.value.set(cudnn_, label, from); },
           [&] { return cudnn_.SetFusedOpsConstParamPackAttribute.status(held.cudnn.get(), label, from); });
  });
}

cudnnStatus_t Shim::get_constant(cudnnFusedOpsConstParamPack_t pack, ConstLabel label, void* to,
                                 int* is_null) noexcept {
  return guarded("cudnnGetFusedOpsConstParamPackAttribute", [&] {
    const ConstObject& held = object(pack);
    present(to, "place for the result");
    *present(is_null, "place for isNULL") = 0;
    either([&] { *is_null = held.value.get(cudnn_, label, to) ? 0 : 1; },
           [&] {
             return cudnn_.GetFusedOpsConstParamPackAttribute.status(held.cudnn.get(), label, to, is_null);
           });
  });
}

cudnnStatus_t Shim::create_variant_pack(cudnnFusedOpsVariantParamPack_t* pack, cudnnFusedOps_t op) noexcept {
  return guarded("cudnnCreateFusedOpsVariantParamPack", [&] {
    create<VariantObject>(pack, op, cudnn_.CreateFusedOpsVariantParamPack,
                          cudnn_.DestroyFusedOpsVariantParamPack);
  });
}

cudnnStatus_t Shim::destroy_variant_pack(cudnnFusedOpsVariantParamPack_t pack) noexcept {
  delete reinterpret_cast<VariantObject*>(pack);
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t Shim::set_variant(cudnnFusedOpsVariantParamPack_t pack, VariantLabel label,
                                void* from) noexcept {
  return guarded("cudnnSetFusedOpsVariantParamPackAttribute", [&] {
    VariantObject& held = object(pack);
    either([&] { held.value.set(label, from); },
           [&] { return cudnn_.SetFusedOpsVariantParamPackAttribute.status(held.cudnn.get(), label, from); });
  });
}

cudnnStatus_t Shim::get_variant(cudnnFusedOpsVariantParamPack_t pack, VariantLabel label, void* to) noexcept {
  return guarded("cudnnGetFusedOpsVariantParamPackAttribute", [&] {
    VariantObject& held = object(pack);
    present(to, "place for the result");
    either([&] { held.value.get(label, to); },
           [&] { return cudnn_.GetFusedOpsVariantParamPackAttribute.status(held.cudnn.get(), label, to); });
  });
}

cudnnStatus_t Shim::create_plan(cudnnFusedOpsPlan_t* plan, cudnnFusedOps_t op) noexcept {
  return guarded("cudnnCreateFusedOpsPlan", [&] {
    create<PlanObject>(plan, op, cudnn_.CreateFusedOpsPlan, cudnn_.DestroyFusedOpsPlan);
  });
}

cudnnStatus_t Shim::destroy_plan(cudnnFusedOpsPlan_t plan) noexcept {
  delete reinterpret_cast<PlanObject*>(plan);
  return CUDNN_STATUS_SUCCESS;
}

Stream Shim::stream_of(cudnnHandle_t handle) const {
  cudaStream_t stream = nullptr;
  cudnn_.GetStream(handle, &stream);
  return stream;
}

void Shim::make_with_cudnn(cudnnHandle_t handle, cudnnFusedOpsPlan_t plan, cudnnFusedOpsConstParamPack_t pack,
                           Outcome& outcome) {
  const ConstObject& constants = object(pack);
  either([&] { outcome.recipe = std::make_shared<const Recipe>(translate(constants.value, settings_)); },
         [&] {
           const cudnnStatus_t status = cudnn_.MakeFusedOpsPlan.status(
               handle, object(plan).cudnn.get(), constants.cudnn.get(), &outcome.workspace_bytes);
           if (status != CUDNN_STATUS_SUCCESS && outcome.recipe)
             throw Refusal(status, known_limit(outcome.recipe->main_op()));
           return status;
         });
  if (!outcome.recipe) return;
  if (const core::Op& op = outcome.recipe->main_op(); op.prologue.affine && op.shape.c % 2 == 1) {
    log_.say(core::text("cuDNN accepted ", core::describe(op),
                        ", but its prologue is known to give wrong numbers ",
                        "on an odd channel count. TWINFUSE_FUSEDOPS=auto gives right ones."));
  }
}

cudnnStatus_t Shim::make_plan(cudnnHandle_t handle, cudnnFusedOpsPlan_t plan,
                              cudnnFusedOpsConstParamPack_t pack, std::size_t* workspace_bytes) noexcept {
  return guarded("cudnnMakeFusedOpsPlan", [&] {
    present(handle, "handle");
    present(workspace_bytes, "place for the workspace's size");
    Plan& made = object(plan).value;
    const ConstPack& constants = object(pack).value;
    require_same_op(made.op, constants.op);
    made = {made.op};
    PlanKey key{passes_through() ? 0 : machine_.current_device(), constants};
    const auto note = [&] {
      bool fresh = false;
      made.use = report_.note(key, made.outcome, fresh);
      if (fresh) write_report();
    };
    try {
      if (passes_through()) {
        make_with_cudnn(handle, plan, pack, made.outcome);
      } else {
        planner_.plan(key, stream_of(handle), made.outcome);
      }
    } catch (const std::exception& error) {
      made.outcome.refusal = error.what();
      note();
      throw;
    }
    note();
    made.device = key.first;
    made.constants = std::move(key.second);
    *workspace_bytes = made.outcome.workspace_bytes;
  });
}

void Shim::run(const Runner& runner, const VariantPack& variants, Stream stream, bool capturing) {
  const bool in_place = runner.works_in_place(variants);
  bool check = settings_.mode == ShimMode::kCheck;
  if (check && (capturing || in_place || runner.runs_misaligned(variants))) {
    const char* reason = capturing  ? "are captured in a CUDA graph"
                         : in_place ? "work in place"
                                    : "have pointers off a multiple of 16 bytes";
    log_.say(core::text("Calls of ", name(variants.op), " that ", reason, " are not checked."));
    check = false;
  }
  if (capturing) runner.pin();
  runner.run(variants, stream, check);
}

// Some frameworks keep one plan for all their GPUs.
Outcome Shim::plan_again(const PlanKey& key, std::size_t workspace_bytes, Stream stream) {
  Outcome outcome;
  planner_.plan(key, stream, outcome);
  if (outcome.workspace_bytes > workspace_bytes) {
    bad_param("The plan was made on another GPU. On GPU ", key.first, " it needs a workspace of ",
              outcome.workspace_bytes, " bytes, and has ", workspace_bytes, ". Make a plan for each GPU.");
  }
  return outcome;
}

cudnnStatus_t Shim::execute(cudnnHandle_t handle, cudnnFusedOpsPlan_t plan,
                            cudnnFusedOpsVariantParamPack_t pack) noexcept {
  return guarded("cudnnFusedOpsExecute", [&] {
    const Stream stream = stream_of(present(handle, "handle"));
    const Plan& made = object(plan).value;
    const VariantPack& variants = object(pack).value;
    require_same_op(made.op, variants.op);
    if (!made.constants)
      bad_param("The plan has not been made: cudnnMakeFusedOpsPlan must succeed on it first.");
    const int device = passes_through() ? made.device : machine_.current_device();
    const bool moved = device != made.device;
    const Outcome replanned =
        moved ? plan_again({device, *made.constants}, variants.workspace_bytes, stream) : Outcome{};
    const Outcome& outcome = moved ? replanned : made.outcome;
    const bool capturing = machine_.is_capturing(stream);
    // Memory that a captured graph allocates for itself is not mapped yet, so it would look like the host's.
    const auto on_host = [&](const void* pointer) { return !capturing && machine_.is_host_memory(pointer); };
    either(
        [&] {
          if (outcome.recipe)
            check_arguments(*made.constants, *outcome.recipe, outcome.workspace_bytes, variants, on_host);
          if (outcome.runner) run(*outcome.runner, variants, stream, capturing);
        },
        [&] {
          return cudnn_.FusedOpsExecute.status(handle, object(plan).cudnn.get(), object(pack).cudnn.get());
        });
    if (!made.use) return;
    ++made.use->executed;
    made.use->count = variants.count;
  });
}

// A report that cannot be written does not stop the program.
void Shim::write_report() noexcept {
  try {
    report_.write();
  } catch (const std::exception& error) {
    log_.say(core::text("TWINFUSE_FUSEDOPS_REPORT cannot be written. ", error.what()));
  }
}

void Shim::finish() noexcept {
  write_report();
  if (settings_.mode != ShimMode::kCheck) return;
  guarded("The check's summary", [&] {
    for (const CheckSummary& summary : planner_.check_summaries()) {
      std::string lines = core::text("The check made ", summary);
      lines.pop_back();
      log_.say(lines);
    }
  });
}

}  // namespace twinfuse::shim
