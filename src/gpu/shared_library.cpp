#include "gpu/shared_library.hpp"

#include <dlfcn.h>

#include "base/text.hpp"

namespace twinfuse::gpu {

SharedLibrary SharedLibrary::open(const std::string& path) {
  void* handle = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (handle == nullptr) core::fail(ErrorCode::kUnavailable, "a library could not be loaded: ", dlerror());
  return SharedLibrary(handle);
}

SharedLibrary SharedLibrary::find(const std::string& soname, const std::string& last_folder) {
  // dlopen answers a soname with the copy that is already loaded, if there is one.
  for (const std::string& path : {soname, core::text(last_folder, "/", soname)}) {
    if (void* handle = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL)) return SharedLibrary(handle);
  }
  core::fail(ErrorCode::kUnavailable, soname, " was not found; add its folder to LD_LIBRARY_PATH");
}

std::optional<SharedLibrary> SharedLibrary::loaded(const std::string& soname) {
  void* handle = dlopen(soname.c_str(), RTLD_NOW | RTLD_LOCAL | RTLD_NOLOAD);
  return handle == nullptr ? std::nullopt : std::optional(SharedLibrary(handle));
}

void* SharedLibrary::address(const char* name) const { return dlsym(handle_, name); }

}  // namespace twinfuse::gpu
