#include "shim/library.hpp"

#include <dlfcn.h>

#include <filesystem>

#include "gpu/versions.hpp"
#include "shim/refusal.hpp"
#include "shim/settings.hpp"

namespace twinfuse::shim {
namespace {

constexpr const char* kVersion = "cudnnGetVersion";

// Empty if there is none. Python loads libraries privately, where only their names find them.
std::string loaded_cudnn() {
  if (void* function = dlsym(RTLD_NEXT, kVersion)) return gpu::file_of(function);
  std::string found;
  for (const char* name : {"libcudnn.so.7", "libcudnn.so.8", "libcudnn.so.9", "libcudnn.so.10"}) {
    void* library = dlopen(name, RTLD_LAZY | RTLD_NOLOAD);
    if (library == nullptr) continue;
    const std::string file = gpu::file_of(dlsym(library, kVersion));
    if (!found.empty()) {
      not_supported("Both ", found, " and ", file,
                    " are loaded; add the one whose cudnnFusedOps the program ",
                    "means to LD_PRELOAD, after the shim.");
    }
    found = file;
  }
  return found;
}

}  // namespace

gpu::SharedLibrary find_program_cudnn() {
  const std::string loaded = loaded_cudnn(), wanted = variable("TWINFUSE_CUDNN");
  if (loaded.empty()) return gpu::Cudnn::find();
  const auto cudnn = gpu::SharedLibrary::open(loaded);
  std::error_code error;
  if (version_of(cudnn) / 10000 == 9 && !wanted.empty() &&
      !std::filesystem::equivalent(wanted, loaded, error)) {
    bad_param("TWINFUSE_CUDNN is ", wanted, ", but the program uses ", loaded,
              ". Unset it: the shim does not mix two copies of cuDNN.");
  }
  return cudnn;
}

std::size_t version_of(const gpu::SharedLibrary& cudnn) {
  auto* get_version = cudnn.function<decltype(cudnnGetVersion)>(kVersion);
  if (get_version == nullptr) not_supported("The library that was loaded as cuDNN has no ", kVersion, ".");
  return get_version();
}

}  // namespace twinfuse::shim
