#include "shim/arguments.hpp"

#include <cmath>

#include "shim/refusal.hpp"

namespace twinfuse::shim {
namespace {

using HostTest = std::function<bool(const void*)>;

void require_on_device(VariantLabel label, const void* pointer, const HostTest& is_host_memory) {
  if (is_host_memory(pointer))
    bad_param(name(label), " is ", pointer, ", which is host memory; it must be on the GPU.");
}

void check_pointer(const TensorLabels& labels, const Layout& layout, const void* pointer,
                   const HostTest& is_host_memory) {
  if (pointer == nullptr)
    bad_param(name(labels.pointer), " is missing, though ", name(labels.placeholder), " declared it.");
  if (const std::size_t off = reinterpret_cast<std::uintptr_t>(pointer) % layout.alignment; off != 0) {
    bad_param(name(labels.pointer), " is misaligned: ", pointer, " is ", off,
              " bytes past a multiple of the ", layout.alignment, " that ", name(labels.placeholder),
              " declared.", layout.alignment == 16 ? " Align it, or declare CUDNN_PTR_ELEM_ALIGNED." : "");
  }
  require_on_device(labels.pointer, pointer, is_host_memory);
}

void check_workspace(std::size_t bytes, const VariantPack& variants, const HostTest& is_host_memory) {
  if (bytes == 0) return;
  if (variants.workspace == nullptr)
    bad_param("CUDNN_PTR_WORKSPACE is missing, and the plan reported ", bytes, " bytes.");
  if (variants.workspace_bytes < bytes) {
    bad_param("CUDNN_SCALAR_SIZE_T_WORKSPACE_SIZE_IN_BYTES is ", variants.workspace_bytes,
              ", and the plan reported ", bytes, " bytes.");
  }
  require_on_device(CUDNN_PTR_WORKSPACE, variants.workspace, is_host_memory);
}

void check_scalars(const Recipe& recipe, const VariantPack& variants) {
  if (!recipe.finalizes()) return;
  if (!std::isfinite(variants.eps) || variants.eps < 0)
    bad_param("CUDNN_SCALAR_DOUBLE_BN_EPSILON is ", variants.eps, "; it must be finite and at least 0.");
  if (variants.op != CUDNN_FUSED_BN_FINALIZE_STATISTICS_TRAINING) return;
  const bool unbiased = recipe.given(core::Port::kRunningVar) != nullptr;
  if (variants.count < (unbiased ? 2 : 1)) {
    bad_param("CUDNN_SCALAR_INT64_T_BN_ACCUMULATION_COUNT is ", variants.count,
              "; it must be N * H * W, and at least ", unbiased ? "2 for the running variance." : "1.");
  }
  if (!std::isfinite(variants.momentum))
    bad_param("CUDNN_SCALAR_DOUBLE_BN_EXP_AVG_FACTOR is ", variants.momentum, "; it must be finite.");
}

}  // namespace

void check_arguments(const ConstPack& constants, const Recipe& recipe, std::size_t workspace_bytes,
                     const VariantPack& variants, const HostTest& is_host_memory) {
  for (const TensorLabels& labels : all_tensors()) {
    const void* pointer = variants.pointers[labels.port];
    if (const Layout* layout = recipe.given(labels.port)) {
      check_pointer(labels, *layout, pointer, is_host_memory);
    } else if (pointer != nullptr && constants.value(labels.placeholder) == CUDNN_PTR_NULL) {
      bad_param(name(labels.pointer), " is set, but ", name(labels.placeholder),
                " was CUDNN_PTR_NULL when the plan was made.");
    }
  }
  check_workspace(workspace_bytes, variants, is_host_memory);
  check_scalars(recipe, variants);
}

}  // namespace twinfuse::shim
