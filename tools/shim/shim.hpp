// The twelve cudnnFusedOps functions, on cuDNN 9. None throws: a failure is a status, and a sentence in the
// log.
#pragma once

#include "shim/planner.hpp"

namespace twinfuse::shim {

// Any thread may use it; as in cuDNN, a pack or plan is changed by one thread at a time.
class Shim {
 public:
  Shim(Settings settings, const gpu::SharedLibrary& cudnn, Machine machine, Log& log);

  cudnnStatus_t create_const_pack(cudnnFusedOpsConstParamPack_t* pack, cudnnFusedOps_t op) noexcept;
  cudnnStatus_t destroy_const_pack(cudnnFusedOpsConstParamPack_t pack) noexcept;
  cudnnStatus_t set_constant(cudnnFusedOpsConstParamPack_t pack, ConstLabel label, const void* from) noexcept;
  cudnnStatus_t get_constant(cudnnFusedOpsConstParamPack_t pack, ConstLabel label, void* to,
                             int* is_null) noexcept;

  cudnnStatus_t create_variant_pack(cudnnFusedOpsVariantParamPack_t* pack, cudnnFusedOps_t op) noexcept;
  cudnnStatus_t destroy_variant_pack(cudnnFusedOpsVariantParamPack_t pack) noexcept;
  cudnnStatus_t set_variant(cudnnFusedOpsVariantParamPack_t pack, VariantLabel label, void* from) noexcept;
  cudnnStatus_t get_variant(cudnnFusedOpsVariantParamPack_t pack, VariantLabel label, void* to) noexcept;

  cudnnStatus_t create_plan(cudnnFusedOpsPlan_t* plan, cudnnFusedOps_t op) noexcept;
  cudnnStatus_t destroy_plan(cudnnFusedOpsPlan_t plan) noexcept;
  cudnnStatus_t make_plan(cudnnHandle_t handle, cudnnFusedOpsPlan_t plan, cudnnFusedOpsConstParamPack_t pack,
                          std::size_t* workspace_bytes) noexcept;
  cudnnStatus_t execute(cudnnHandle_t handle, cudnnFusedOpsPlan_t plan,
                        cudnnFusedOpsVariantParamPack_t pack) noexcept;

  // Writes the report with its final counts, and logs the checks' totals. It makes no call to the GPU.
  void finish() noexcept;

 private:
  bool passes_through() const { return settings_.mode == ShimMode::kLegacy; }
  template <class Body>
  cudnnStatus_t guarded(const char* function, const Body& body) noexcept;
  template <class Own, class Cudnn>
  void either(const Own& own, const Cudnn& cudnn);
  template <class Object, class Handle, class Create, class Destroy>
  void create(Handle* result, cudnnFusedOps_t op, const Create& cudnn_create, const Destroy& cudnn_destroy);
  Stream stream_of(cudnnHandle_t handle) const;
  void make_with_cudnn(cudnnHandle_t handle, cudnnFusedOpsPlan_t plan, cudnnFusedOpsConstParamPack_t pack,
                       Outcome& outcome);
  Outcome plan_again(const PlanKey& key, std::size_t workspace_bytes, Stream stream);
  void run(const Runner& runner, const VariantPack& variants, Stream stream, bool capturing);
  void write_report() noexcept;

  Settings settings_;
  Library cudnn_;
  Machine machine_;
  Log& log_;
  Planner planner_{settings_, machine_, log_};
  Report report_{settings_};
};

}  // namespace twinfuse::shim
