#include "compat/select/survey.hpp"

#include <unistd.h>

#include <algorithm>

#include "base/text.hpp"
#include "compat/select/selector.hpp"

#if TWINFUSE_HAS_CUDA
#include "gpu/versions.hpp"
#endif

namespace twinfuse::compat {
namespace {

namespace fs = std::filesystem;
using core::Op;
using core::text;

constexpr core::Geometry kConv{.n = 4,
                               .h = 16,
                               .w = 16,
                               .c = 64,
                               .k = 64,
                               .r = 3,
                               .s = 3,
                               .pad_top = 1,
                               .pad_bottom = 1,
                               .pad_left = 1,
                               .pad_right = 1};
constexpr core::Geometry kRows{.n = 256, .c = 256};
constexpr std::int64_t kOddChannels = 35;
constexpr double kEps = 1e-5, kMomentum = 0.1;

struct Fusion {
  const char* name;
  Op op;
};

// Each op in the form that a layer of this type would ask of this backend.
std::vector<Fusion> fusions(DType dtype, const std::string& backend, bool on_gpu) {
  using core::Affine;
  using core::Gate;
  using enum core::OpKind;
  const bool half = dtype == DType::kF16;
  const core::Moments moments = core::is_16_bit(dtype) ? core::Moments::kRaw : core::Moments::kCentred;
  const core::Residual add = core::Residual::kPlain;
  const Gate mask = backend == "legacy" ? Gate::kLegacyWords : Gate::kBits;
  const core::Geometry image = kConv.input();
  core::Geometry odd = kConv;
  odd.c = kOddChannels;
  const auto with_epilogue = [](Affine affine) {
    return Op{.shape = kConv, .epilogue = {.affine = affine, .activation = core::kRelu}};
  };
  std::vector<Fusion> all{
      {"conv + statistics", {.shape = kConv, .epilogue = {.moments = moments}}},
      {"prologue + conv",
       {.shape = kConv, .half_scale = half, .prologue = {.affine = true, .activation = core::kRelu}}},
      {"prologue + conv + statistics",
       {.shape = kConv,
        .half_scale = half,
        .prologue = {.affine = true, .activation = core::kRelu},
        .epilogue = {.moments = moments}}},
      {"prologue + conv, odd channels",
       {.shape = odd, .half_scale = half, .prologue = {.affine = true, .activation = core::kRelu}}},
      {"prologue + weight gradient",
       {.kind = kWeightGrad,
        .shape = kConv,
        .half_scale = half,
        .prologue = {.affine = true, .activation = core::kRelu}}},
      {"data gradient + add", {.kind = kDataGrad, .shape = kConv, .epilogue = {.accumulate = true}}},
      {"data gradient + BN sums",
       {.kind = kDataGrad,
        .shape = kConv,
        .epilogue = {.activation = core::gated_relu(Gate::kRecompute), .bn_sums = true}}},
      {"BN finalize",
       {.kind = kFinalize,
        .shape = image,
        .half_scale = half,
        .eps = kEps,
        .momentum = kMomentum,
        .prologue = {.moments = moments}}},
      {"scale + bias + add + ReLU",
       {.kind = kTail,
        .shape = image,
        .half_scale = half,
        .epilogue = {.residual = add, .activation = core::kRelu}}},
      {"BN + add + ReLU + mask",
       {.kind = kNorm,
        .shape = image,
        .eps = kEps,
        .momentum = kMomentum,
        .epilogue = {.residual = add, .activation = core::gated_relu(mask)}}},
      {"BN gradient + mask + fork",
       {.kind = kTailGrad, .shape = image, .prologue = {.activation = core::gated_relu(mask), .fork = true}}},
      {"conv + bias + ReLU", with_epilogue(Affine::kBias)},
      {"conv + scale + bias + ReLU", with_epilogue(Affine::kScaleBias)},
      {"layer norm", {.kind = kLayerNorm, .shape = kRows, .eps = kEps}},
      {"layer norm gradient", {.kind = kLayerNormGrad, .shape = kRows}},
  };
  for (Fusion& each : all) {
    each.op.dtype = dtype;
    each.op.tf32 = on_gpu && dtype == DType::kF32 && each.op.is_convolution();
  }
  return all;
}

// For a backend that gave neither a plan nor a reason.
std::string unspoken_reason(const Platform& platform, const std::string& name, const Op& op) {
  const bool offered = std::ranges::any_of(platform.backends, [&](const auto& backend) {
    return backend->name() == name && !backend->offer(op, false).candidates.empty();
  });
  return offered ? "it has only last-resort plans, and its separate ops run instead"
                 : "this API has no such operation";
}

// A decomposition, or a plan of the helper, is no credit to the backend.
void fill(FusionCell& cell, const Choice& choice, const Platform& platform) {
  if (choice.kernel && choice.kernel->backend == cell.backend) {
    cell.support = Support::kWorks;
    cell.plan = choice.kernel->name;
    return;
  }
  for (const CandidateReport& each : choice.rejected) {
    if (each.backend != cell.backend || each.op != cell.op) continue;
    if (each.verdict == Verdict::kWrong) {
      cell = {cell.backend, cell.dtype, Support::kWrong, cell.op, each.plan, each.reason};
      return;
    }
    if (cell.reason.empty()) cell.reason = each.reason;
  }
  if (cell.reason.empty()) cell.reason = unspoken_reason(platform, cell.backend, choice.op);
}

Component plan_cache() {
  const fs::path folder = PlanStore(std::nullopt, "").directory();
  const std::string remedy =
      ", so each start tunes again; set TWINFUSE_CACHE_DIR to a folder that can be written";
  if (folder.empty()) return {.name = "plan cache", .problem = "it is turned off" + remedy};
  std::error_code ignored;
  fs::path nearest = fs::absolute(folder, ignored);
  while (!fs::exists(nearest, ignored) && nearest.has_relative_path()) nearest = nearest.parent_path();
  if (!fs::is_directory(nearest, ignored) || access(nearest.c_str(), W_OK | X_OK) != 0) {
    return {.name = "plan cache", .path = folder.string(), .problem = "it cannot be written" + remedy};
  }
  return {"plan cache", fs::exists(folder, ignored) ? "writable" : "not made yet", folder.string()};
}

}  // namespace

std::vector<Component> survey_components([[maybe_unused]] int device) {
#if TWINFUSE_HAS_CUDA
  std::vector<Component> components = gpu::installed_components(device);
#else
  std::vector<Component> components{
      {.name = "CUDA runtime",
       .problem = "twinfuse was built without CUDA, so it does not look for a GPU; install a CUDA toolkit of "
                  "version 12 or later and cuDNN 9, and build again with TWINFUSE_CUDA=ON"}};
#endif
  components.push_back(plan_cache());
  return components;
}

std::vector<FusionRow> survey_fusions(const Platform& platform, const std::vector<std::string>& backends) {
  const ContextOptions options{.tune = false, .cache_directory = ""};
  Selector selector(platform, options);
  std::vector<FusionRow> rows;
  for (const std::string& backend : backends) {
    const Policy policy{backend};
    std::vector<Op> ops;  // Row by row, for one type after another.
    for (const DType dtype : {DType::kF16, DType::kBF16, DType::kF32}) {
      const std::vector<Fusion> all = fusions(dtype, backend, platform.device->is_gpu());
      for (std::size_t i = 0; i < all.size(); ++i) {
        if (i == rows.size()) rows.push_back({all[i].name});
        ops.push_back(all[i].op);
      }
    }
    Selector::Session session(selector);
    session.prepare(ops, policy);
    for (std::size_t i = 0; i < ops.size(); ++i) {
      FusionCell cell{.backend = backend, .dtype = ops[i].dtype, .op = core::describe(ops[i])};
      try {
        fill(cell, *session.resolve(ops[i], policy), platform);
      } catch (const Error& error) {
        cell.reason = text("it could not be tried: ", error.what());
      }
      rows[i % rows.size()].cells.push_back(std::move(cell));
    }
  }
  return rows;
}

}  // namespace twinfuse::compat
