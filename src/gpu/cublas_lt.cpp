#include "gpu/cublas_lt.hpp"

#include "base/text.hpp"

namespace twinfuse::gpu {

// The functions that we call are the same in these major versions.
SharedLibrary CublasLt::find() {
  const auto soname = [](int major) { return core::text("libcublasLt.so.", major); };
  for (const int major : {CUBLAS_VER_MAJOR, 13, 12}) {
    if (const std::optional<SharedLibrary> library = SharedLibrary::loaded(soname(major))) return *library;
  }
  return SharedLibrary::find(soname(CUBLAS_VER_MAJOR), TWINFUSE_CUDA_FOLDER);
}

CublasLt::CublasLt() : library_(find()) {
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
