// What libtwinfuse_fusedops.so exports. Nothing happens until the first call, so preloading it costs other
// processes nothing.
#include <unistd.h>

#include <cstdlib>

#include "shim/refusal.hpp"
#include "shim/shim.hpp"

namespace twinfuse::shim {
namespace {

// It is never destroyed, since programs destroy their plans while they exit.
class Process {
 public:
  static Process& get() {
    static auto* const kProcess = new Process;
    return *kProcess;
  }

  template <class... Parameters>
  cudnnStatus_t call(cudnnStatus_t (Shim::*method)(Parameters...) noexcept, const char* name,
                     Parameters... arguments) {
    if (shim_) return (*shim_.*method)(arguments...);
    auto* function = other_cudnn_ ? other_cudnn_->function<cudnnStatus_t(Parameters...)>(name) : nullptr;
    return function != nullptr ? function(arguments...) : failure_;
  }

 private:
  Process() {
    try {
      start();
    } catch (const std::exception& error) {
      if (const auto* refusal = dynamic_cast<const Refusal*>(&error)) failure_ = refusal->status;
      log_.say(core::text("The shim cannot start, so every cudnnFusedOps call fails. ", error.what()));
    }
  }

  void start() {
    const gpu::SharedLibrary cudnn = find_program_cudnn();
    if (const std::size_t version = version_of(cudnn); version / 10000 != 9) {
      other_cudnn_ = cudnn;
      log_.say(core::text(
          "This process has cuDNN ", version / (version < 10000 ? 1000 : 10000), " (version ", version,
          "), and the shim needs cuDNN 9. Every cudnnFusedOps call passes through unchanged."));
      return;
    }
    shim_ = std::make_unique<Shim>(read_settings(), cudnn, this_machine(), log_);
    std::atexit([] {
      // A forked child must not replace its parent's report.
      if (get().id_ == getpid()) get().shim_->finish();
    });
  }

  pid_t id_ = getpid();
  Log log_{file_sink(path_variable("TWINFUSE_LOG"))};
  std::unique_ptr<Shim> shim_;
  std::optional<gpu::SharedLibrary> other_cudnn_;
  cudnnStatus_t failure_ = CUDNN_STATUS_NOT_SUPPORTED;
};

template <class... Parameters>
cudnnStatus_t call(cudnnStatus_t (Shim::*method)(Parameters...) noexcept, const char* name,
                   std::type_identity_t<Parameters>... arguments) noexcept {
  try {
    return Process::get().call(method, name, arguments...);
  } catch (...) {
    return CUDNN_STATUS_INTERNAL_ERROR;
  }
}

}  // namespace
}  // namespace twinfuse::shim

using twinfuse::shim::call;
using twinfuse::shim::Shim;

// NOLINTBEGIN(readability-identifier-naming): the parameters keep the names that cuDNN's header gives them.

cudnnStatus_t cudnnCreateFusedOpsConstParamPack(cudnnFusedOpsConstParamPack_t* constPack,
                                                cudnnFusedOps_t ops) {
  return call(&Shim::create_const_pack, __func__, constPack, ops);
}

cudnnStatus_t cudnnDestroyFusedOpsConstParamPack(cudnnFusedOpsConstParamPack_t constPack) {
  return call(&Shim::destroy_const_pack, __func__, constPack);
}

cudnnStatus_t cudnnSetFusedOpsConstParamPackAttribute(cudnnFusedOpsConstParamPack_t constPack,
                                                      cudnnFusedOpsConstParamLabel_t paramLabel,
                                                      const void* param) {
  return call(&Shim::set_constant, __func__, constPack, paramLabel, param);
}

cudnnStatus_t cudnnGetFusedOpsConstParamPackAttribute(cudnnFusedOpsConstParamPack_t constPack,
                                                      cudnnFusedOpsConstParamLabel_t paramLabel, void* param,
                                                      int* isNULL) {
  return call(&Shim::get_constant, __func__, constPack, paramLabel, param, isNULL);
}

cudnnStatus_t cudnnCreateFusedOpsVariantParamPack(cudnnFusedOpsVariantParamPack_t* varPack,
                                                  cudnnFusedOps_t ops) {
  return call(&Shim::create_variant_pack, __func__, varPack, ops);
}

cudnnStatus_t cudnnDestroyFusedOpsVariantParamPack(cudnnFusedOpsVariantParamPack_t varPack) {
  return call(&Shim::destroy_variant_pack, __func__, varPack);
}

cudnnStatus_t cudnnSetFusedOpsVariantParamPackAttribute(cudnnFusedOpsVariantParamPack_t varPack,
                                                        cudnnFusedOpsVariantParamLabel_t paramLabel,
                                                        void* ptr) {
  return call(&Shim::set_variant, __func__, varPack, paramLabel, ptr);
}

cudnnStatus_t cudnnGetFusedOpsVariantParamPackAttribute(cudnnFusedOpsVariantParamPack_t varPack,
                                                        cudnnFusedOpsVariantParamLabel_t paramLabel,
                                                        void* ptr) {
  return call(&Shim::get_variant, __func__, varPack, paramLabel, ptr);
}

cudnnStatus_t cudnnCreateFusedOpsPlan(cudnnFusedOpsPlan_t* plan, cudnnFusedOps_t ops) {
  return call(&Shim::create_plan, __func__, plan, ops);
}

cudnnStatus_t cudnnDestroyFusedOpsPlan(cudnnFusedOpsPlan_t plan) {
  return call(&Shim::destroy_plan, __func__, plan);
}

cudnnStatus_t cudnnMakeFusedOpsPlan(cudnnHandle_t handle, cudnnFusedOpsPlan_t plan,
                                    cudnnFusedOpsConstParamPack_t constPack, size_t* workspaceSizeInBytes) {
  return call(&Shim::make_plan, __func__, handle, plan, constPack, workspaceSizeInBytes);
}

cudnnStatus_t cudnnFusedOpsExecute(cudnnHandle_t handle, cudnnFusedOpsPlan_t plan,
                                   cudnnFusedOpsVariantParamPack_t varPack) {
  return call(&Shim::execute, __func__, handle, plan, varPack);
}

// NOLINTEND(readability-identifier-naming)
