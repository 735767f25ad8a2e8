#include "gpu/cublas_lt.hpp"

#include "base/text.hpp"

namespace twinfuse::gpu {

CublasLt::CublasLt()
    : library_(SharedLibrary::find(core::text("libcublasLt.so.", CUBLAS_VER_MAJOR), TWINFUSE_CUDA_FOLDER)) {
  const cublasStatus_t status = Create(&handle_);
  if (status != CUBLAS_STATUS_SUCCESS) {
    core::fail(ErrorCode::kUnavailable, "cublasLtCreate returned ", GetStatusName(status));
  }
}

CublasLt::~CublasLt() { Destroy(handle_); }

std::string CublasLt::version() const {
  const std::size_t number = GetVersion();
  return core::text("cuBLASLt ", number / 10000, ".", number % 10000 / 100, ".", number % 100);
}

void CublasLt::check(cublasStatus_t status, const char* what) const {
  if (status != CUBLAS_STATUS_SUCCESS)
    core::fail(ErrorCode::kDevice, what, " returned ", GetStatusName(status));
}

}  // namespace twinfuse::gpu
