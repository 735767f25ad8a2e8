#include "gpu/nvrtc.hpp"

#include <dlfcn.h>

#include <filesystem>
#include <map>
#include <mutex>
#include <vector>

#include "base/text.hpp"
#include "gpu/cudnn.hpp"
#include "gpu/versions.hpp"

namespace twinfuse::gpu {
namespace {

namespace fs = std::filesystem;
using core::text;

constexpr int kNow = RTLD_NOW | RTLD_LOCAL;

// What the loaded cuDNN asks of NVRTC.
struct Wanted {
  int major = CUDART_VERSION / 1000;
  std::vector<fs::path> folders = {};
};

// Where a dlopen from inside `library` looks: LD_LIBRARY_PATH, then the library's own RUNPATH.
std::vector<fs::path> search_folders(void* library) {
  Dl_serinfo size{};
  if (library == nullptr || dlinfo(library, RTLD_DI_SERINFOSIZE, &size) != 0) return {};
  std::vector<Dl_serinfo> storage(size.dls_size / sizeof(Dl_serinfo) + 1, size);
  if (dlinfo(library, RTLD_DI_SERINFO, storage.data()) != 0) return {};
  const Dl_serpath* entries = storage.front().dls_serpath;
  std::vector<fs::path> folders;
  folders.reserve(size.dls_cnt);
  for (unsigned i = 0; i < size.dls_cnt; ++i) folders.emplace_back(entries[i].dls_name);
  return folders;
}

// It is libcudnn_graph that loads NVRTC. In a pip install its RUNPATH leads to the neighbouring packages.
Wanted ask_cudnn() {
  Wanted wanted;
  try {
    auto* cuda_version = Cudnn::find().function<decltype(cudnnGetCudartVersion)>("cudnnGetCudartVersion");
    if (cuda_version == nullptr) return wanted;
    if (const std::size_t number = cuda_version(); number > 0) wanted.major = static_cast<int>(number / 1000);
    const char* name = "libcudnn_graph.so.9";
    const fs::path beside = fs::path(file_of(reinterpret_cast<void*>(cuda_version))).replace_filename(name);
    void* graph = dlopen(name, kNow | RTLD_NOLOAD);
    wanted.folders = search_folders(graph != nullptr ? graph : dlopen(beside.c_str(), kNow));
  } catch (const Error&) {
    // Without cuDNN, what the dynamic linker finds for this build's CUDA is still worth reporting.
    return wanted;
  }
  return wanted;
}

// As for the dynamic linker, the first file of that name is the only one tried.
void* load(const std::string& name, const std::vector<fs::path>& folders) {
  if (void* loaded = dlopen(name.c_str(), kNow | RTLD_NOLOAD)) return loaded;
  for (const fs::path& folder : folders) {
    std::error_code unreadable;
    if (fs::exists(folder / name, unreadable)) return dlopen((folder / name).c_str(), kNow);
  }
  return dlopen(name.c_str(), kNow);
}

// NVRTC's functions return an enum in which 0 is success. Spelling them out spares the build its header.
template <class... Arguments>
int call(void* library, const char* name, Arguments... arguments) {
  return reinterpret_cast<int (*)(Arguments...)>(dlsym(library, name))(arguments...);
}

// Empty if it compiles. This is where a missing libnvrtc-builtins shows, or a GPU that NVRTC does not know.
std::string compile_error(void* library, int architecture) {
  const char* const* none = nullptr;
  void* program = nullptr;
  int status =
      call(library, "nvrtcCreateProgram", &program, "__global__ void probe() {}", "probe.cu", 0, none, none);
  if (status != 0) return text("nvrtcCreateProgram returned ", status);
  const std::string target = text("--gpu-architecture=sm_", architecture);
  const char* const option = target.c_str();
  status = call(library, "nvrtcCompileProgram", program, architecture == 0 ? 0 : 1, &option);
  std::size_t size = 0;
  call(library, "nvrtcGetProgramLogSize", program, &size);
  std::vector<char> log(size + 1);
  call(library, "nvrtcGetProgramLog", program, log.data());
  call(library, "nvrtcDestroyProgram", &program);
  if (status == 0) return {};
  const std::string lines = log.data();
  return text("status ", status, lines.empty() ? "" : ", ", lines.substr(0, lines.find('\n')));
}

Nvrtc examine(int architecture) {
  const Wanted wanted = ask_cudnn();
  const std::string soname = text("libnvrtc.so.", wanted.major);
  const std::string remedy = text("; install the NVRTC of CUDA ", wanted.major, " and put the folder with ",
                                  soname, " and libnvrtc-builtins first in LD_LIBRARY_PATH");
  void* library = load(soname, wanted.folders);
  if (library == nullptr) {
    const char* error = dlerror();
    const std::string cause = error == nullptr ? soname : error;
    library = load("libnvrtc.so", wanted.folders);  // cuDNN's second try.
    if (library == nullptr) return {text("NVRTC could not be loaded (", cause, ")", remedy)};
  }
  for (const char* name : {"nvrtcVersion", "nvrtcCreateProgram", "nvrtcCompileProgram", "nvrtcDestroyProgram",
                           "nvrtcGetProgramLog", "nvrtcGetProgramLogSize", "nvrtcGetErrorString",
                           "nvrtcGetPTX", "nvrtcGetPTXSize", "nvrtcGetCUBIN", "nvrtcGetCUBINSize"}) {
    if (dlsym(library, name) == nullptr) return {text("the library loaded as NVRTC has no ", name, remedy)};
  }
  int major = 0, minor = 0;
  call(library, "nvrtcVersion", &major, &minor);
  Nvrtc found{.version = text(major, ".", minor), .path = file_of(dlsym(library, "nvrtcVersion"))};
  const std::string subject = text("NVRTC ", found.version, " in ", found.path);
  if (major != wanted.major) {
    found.problem = text(subject, " does not match cuDNN, which is built for CUDA ", wanted.major, remedy);
  } else if (const std::string error = compile_error(library, architecture); !error.empty()) {
    found.problem = text(subject, " cannot compile an empty kernel",
                         architecture == 0 ? "" : text(" for sm_", architecture), " (", error, ")", remedy);
  }
  return found;
}

}  // namespace

const Nvrtc& nvrtc_for(int architecture) {
  static std::mutex mutex;
  static std::map<int, Nvrtc> findings;
  const std::lock_guard lock(mutex);
  if (!findings.contains(architecture)) findings[architecture] = examine(architecture);
  return findings[architecture];
}

}  // namespace twinfuse::gpu
