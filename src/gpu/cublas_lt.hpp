// cuBLASLt, loaded at run time: a table of its functions, and one handle, which any thread may use.
#pragma once

#include <cublasLt.h>

#include <memory>
#include <string>

#include "gpu/shared_library.hpp"

// clang-format off
#define TWINFUSE_CUBLAS_LT_FUNCTIONS(X)                                                      \
  X(Create) X(Destroy) X(GetVersion) X(GetStatusName) X(Matmul) X(MatmulAlgoGetHeuristic)    \
  X(MatmulDescCreate) X(MatmulDescDestroy) X(MatmulDescSetAttribute)                         \
  X(MatrixLayoutCreate) X(MatrixLayoutDestroy) X(MatrixLayoutSetAttribute)                   \
  X(MatmulPreferenceCreate) X(MatmulPreferenceDestroy) X(MatmulPreferenceSetAttribute)
// clang-format on

namespace twinfuse::gpu {

class CublasLt {
 public:
  // The process's own copy, whichever CUDA it is for; else the one for this build's. Throws
  // ErrorCode::kUnavailable.
  static SharedLibrary find();
  // For the current device. Throws ErrorCode::kUnavailable.
  CublasLt();
  CublasLt(const CublasLt&) = delete;
  CublasLt& operator=(const CublasLt&) = delete;
  ~CublasLt();

  cublasLtHandle_t handle() const { return handle_; }
  std::string version() const;
  // Throws ErrorCode::kDevice unless `status` is success.
  void check(cublasStatus_t status, const char* what) const;

 private:
  SharedLibrary library_;
  cublasLtHandle_t handle_ = nullptr;

 public:
#define TWINFUSE_DECLARE(name) \
  decltype(::cublasLt##name)* const name = library_.function<decltype(::cublasLt##name)>("cublasLt" #name);
  TWINFUSE_CUBLAS_LT_FUNCTIONS(TWINFUSE_DECLARE)  // NOLINT: cuBLASLt's own names.
#undef TWINFUSE_DECLARE
};

}  // namespace twinfuse::gpu
