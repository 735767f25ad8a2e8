#pragma once

#include <optional>
#include <string>

namespace twinfuse::gpu {

// A library loaded at run time. It is never unloaded, since CUDA libraries do not survive that.
class SharedLibrary {
 public:
  // Both throw ErrorCode::kUnavailable.
  static SharedLibrary open(const std::string& path);
  // The copy that the process already has, else the dynamic linker's, else the one in `last_folder`.
  static SharedLibrary find(const std::string& soname, const std::string& last_folder);
  // Only a copy that the process already has.
  static std::optional<SharedLibrary> loaded(const std::string& soname);

  // From this library's own handle, so a preloaded function of the same name is not picked up. Null if
  // absent.
  template <class Function>
  Function* function(const char* name) const {
    return reinterpret_cast<Function*>(address(name));
  }

 private:
  explicit SharedLibrary(void* handle) : handle_(handle) {}
  void* address(const char* name) const;

  void* handle_;
};

}  // namespace twinfuse::gpu
