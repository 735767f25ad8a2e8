#include "native/conv/gemm.hpp"

#include <array>
#include <cmath>

#include "base/text.hpp"
#include "device/device.hpp"
#include "gpu/cuda_error.hpp"
#include "native/kernels.hpp"

namespace twinfuse::native {
namespace {

using core::Port;

constexpr int kCandidates = 4;
constexpr std::uint64_t kMostWorkspace = std::uint64_t{32} << 20;

// In cuBLAS's column-major terms, NHWC activations are channels x pixels, and a KRSC weight is C x K.
struct Matrix {
  Port port;
  std::int64_t rows, columns;
  cublasOperation_t operation = CUBLAS_OP_N;
};

// The two factors, then the result.
std::array<Matrix, 3> matrices(const core::Op& op) {
  const std::int64_t c = op.shape.c, k = op.shape.k, pixels = op.shape.rows();
  if (op.kind == core::OpKind::kConvForward) {
    return {{{Port::kW, c, k, CUBLAS_OP_T}, {Port::kX, c, pixels}, {Port::kY, k, pixels}}};
  }
  if (op.kind == core::OpKind::kDataGrad)
    return {{{Port::kW, c, k}, {Port::kDy, k, pixels}, {Port::kDx, c, pixels}}};
  return {{{Port::kX, c, pixels},
           {op.gram ? Port::kX : Port::kDy, k, pixels, CUBLAS_OP_T},
           {op.kind == core::OpKind::kProducts ? Port::kProducts : Port::kDw, c, k}}};
}

class Product {
 public:
  // With several `batches`, each matrix follows the one of the batch before.
  Product(std::shared_ptr<const gpu::CublasLt> cublas, const core::Op& op, std::int32_t batches = 1)
      : cublas_(std::move(cublas)), matrices_(matrices(op)), beta_(op.epilogue.accumulate ? 1 : 0) {
    const gpu::CublasLt& lt = *cublas_;
    cublasLtMatmulDesc_t matmul = nullptr;
    lt.check(
        lt.MatmulDescCreate(&matmul, op.tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F, CUDA_R_32F),
        "cublasLtMatmulDescCreate");
    matmul_.reset(matmul, lt.MatmulDescDestroy);
    for (const int i : {0, 1}) {
      lt.check(lt.MatmulDescSetAttribute(matmul,
                                         i == 0 ? CUBLASLT_MATMUL_DESC_TRANSA : CUBLASLT_MATMUL_DESC_TRANSB,
                                         &matrices_[i].operation, sizeof(cublasOperation_t)),
               "cublasLtMatmulDescSetAttribute");
    }
    const cudaDataType_t half = op.dtype == DType::kF16 ? CUDA_R_16F : CUDA_R_16BF;
    for (const int i : {0, 1, 2}) {
      cublasLtMatrixLayout_t layout = nullptr;
      const bool wide = core::port_dtype(op, matrices_[i].port) == DType::kF32;
      lt.check(lt.MatrixLayoutCreate(&layout, wide ? CUDA_R_32F : half, matrices_[i].rows,
                                     matrices_[i].columns, matrices_[i].rows),
               "cublasLtMatrixLayoutCreate");
      layouts_[i].reset(layout, lt.MatrixLayoutDestroy);
      if (batches == 1) continue;
      const auto set = [&](cublasLtMatrixLayoutAttribute_t name, auto value) {
        lt.check(lt.MatrixLayoutSetAttribute(layout, name, &value, sizeof(value)),
                 "cublasLtMatrixLayoutSetAttribute");
      };
      set(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, batches);
      set(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, matrices_[i].rows * matrices_[i].columns);
    }
  }

  std::vector<cublasLtMatmulHeuristicResult_t> algorithms() const {
    const gpu::CublasLt& lt = *cublas_;
    cublasLtMatmulPreference_t preference = nullptr;
    lt.check(lt.MatmulPreferenceCreate(&preference), "cublasLtMatmulPreferenceCreate");
    const std::shared_ptr<cublasLtMatmulPreferenceOpaque_t> owned(preference, lt.MatmulPreferenceDestroy);
    const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t name, auto value) {
      lt.check(lt.MatmulPreferenceSetAttribute(preference, name, &value, sizeof(value)),
               "cublasLtMatmulPreferenceSetAttribute");
    };
    prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, kMostWorkspace);
    // Split sums stay in f32, and are added in a fixed order.
    prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, std::uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
    for (const auto name :
         {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
          CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES}) {
      prefer(name, std::uint32_t{16});
    }
    std::vector<cublasLtMatmulHeuristicResult_t> results(kCandidates);
    int count = 0;
    lt.check(lt.MatmulAlgoGetHeuristic(lt.handle(), matmul_.get(), layouts_[0].get(), layouts_[1].get(),
                                       layouts_[2].get(), layouts_[2].get(), preference, kCandidates,
                                       results.data(), &count),
             "cublasLtMatmulAlgoGetHeuristic");
    results.resize(count);
    return results;
  }

  void run(const cublasLtMatmulHeuristicResult_t& choice, const core::Args& args, void* workspace,
           Stream stream) const {
    const float alpha = 1;
    void* result = args[matrices_[2].port];
    cublas_->check(cublas_->Matmul(cublas_->handle(), matmul_.get(), &alpha, args[matrices_[0].port],
                                   layouts_[0].get(), args[matrices_[1].port], layouts_[1].get(), &beta_,
                                   result, layouts_[2].get(), result, layouts_[2].get(), &choice.algo,
                                   workspace, choice.workspaceSize, gpu::cuda_stream(stream)),
                   "cublasLtMatmul");
  }

 private:
  std::shared_ptr<const gpu::CublasLt> cublas_;
  std::array<Matrix, 3> matrices_;
  float beta_;
  std::shared_ptr<cublasLtMatmulDescOpaque_t> matmul_;
  std::array<std::shared_ptr<cublasLtMatrixLayoutOpaque_t>, 3> layouts_;
};

// What a slice loses grows with its length, and the rounding of a sum in f32 only with the root of its terms.
std::int64_t rows_of_a_slice(std::int64_t rows) {
  const auto root = static_cast<std::int64_t>(std::sqrt(static_cast<double>(rows)));
  return std::clamp<std::int64_t>(root / 8 * 64, 64, 4096);
}

// kProducts as a batch of short sums, since tensor cores truncate as they add; then the column sums.
class SlicedProduct final : public core::Plan {
 public:
  SlicedProduct(const std::shared_ptr<const gpu::CublasLt>& cublas, const core::Op& op,
                const gpu::Hardware& hardware)
      : op_(op), hardware_(hardware) {
    const std::int64_t rows = op.shape.rows(), slice_rows = rows_of_a_slice(rows), whole = rows / slice_rows;
    const auto add = [&](std::int64_t first_slice, std::int64_t slices, std::int64_t length) {
      if (slices * length == 0) return;
      core::Op slice = op;
      slice.shape = {.n = length, .c = op.shape.c, .k = op.shape.k};
      const Product product(cublas, slice, static_cast<std::int32_t>(slices));
      const auto algorithms = product.algorithms();
      if (algorithms.empty()) core::fail(ErrorCode::kDevice, "cuBLASLt has no algorithm for it");
      parts_.push_back({product, algorithms.front(), first_slice, first_slice * slice_rows});
      scratch_bytes_ = std::max(scratch_bytes_, core::aligned(algorithms.front().workspaceSize));
      slices_ += static_cast<int>(slices);
    };
    scratch_bytes_ = core::aligned(partial_sum_bytes(op.shape.k, hardware.multiprocessors));
    add(0, whole, slice_rows);
    add(whole, 1, rows % slice_rows);
  }

  std::size_t workspace_bytes() const override { return scratch_bytes_ + slices_ * slice_bytes(); }

  void run(const core::Args& args, void* workspace, Stream stream) const override {
    void* const partial = core::advance(workspace, scratch_bytes_);
    void* const dy = args[op_.gram ? Port::kX : Port::kDy];
    for (const Part& part : parts_) {
      core::Args own;
      own[Port::kX] = core::advance(args[Port::kX], part.first_row * op_.shape.c * size_of(op_.dtype));
      own[Port::kDy] = core::advance(dy, part.first_row * op_.shape.k * size_of(op_.dtype));
      own[Port::kProducts] = core::advance(partial, part.first_slice * slice_bytes());
      part.product.run(part.choice, own, workspace, stream);
    }
    add_partial_products({op_, args, partial, stream, hardware_}, slices_, false);
    Launch sums{{core::OpKind::kBiasGrad, op_.shape.output(), op_.dtype}, {}, workspace, stream, hardware_};
    sums.args[Port::kDy] = dy;
    sums.args[Port::kDBeta] = args[Port::kSums];
    launch_gradient_sums(sums);
  }

 private:
  struct Part {
    Product product;
    cublasLtMatmulHeuristicResult_t choice;
    std::int64_t first_slice, first_row;
  };

  std::size_t slice_bytes() const { return op_.shape.k * op_.shape.c * sizeof(float); }

  core::Op op_;
  gpu::Hardware hardware_;
  int slices_ = 0;
  std::size_t scratch_bytes_ = 0;
  std::vector<Part> parts_;
};

}  // namespace

core::Candidate sliced_product(const std::shared_ptr<const gpu::CublasLt>& cublas, const core::Op& op,
                               const gpu::Hardware& hardware) {
  return {"cublasLtMatmul(in slices)", [=]() -> core::Built {
            try {
              return {std::make_shared<SlicedProduct>(cublas, op, hardware)};
            } catch (const Error& error) {
              return {.refusal = error.what()};
            }
          }};
}

core::Offer offer_gemm(const std::shared_ptr<const gpu::CublasLt>& cublas, const core::Op& op) {
  if (!op.shape.is_pointwise()) return {};
  try {
    const auto product = std::make_shared<const Product>(cublas, op);
    core::Offer offer;
    for (const cublasLtMatmulHeuristicResult_t& choice : product->algorithms()) {
      offer.candidates.push_back(core::ready_candidate(
          core::text("cublasLtMatmul(heuristic ", offer.candidates.size(), ")"), choice.workspaceSize,
          [product, choice](const core::Args& args, void* workspace, Stream stream) {
            product->run(choice, args, workspace, stream);
          }));
    }
    return offer;
  } catch (const Error& error) {
    return core::refuse(error.what());
  }
}

}  // namespace twinfuse::native
