#include "native/gemm.hpp"

#include <array>

#include "core/text.hpp"
#include "gpu/cuda_error.hpp"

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
  return {{{Port::kX, c, pixels}, {Port::kDy, k, pixels, CUBLAS_OP_T}, {Port::kDw, c, k}}};
}

class Product {
 public:
  Product(std::shared_ptr<const gpu::CublasLt> cublas, const core::Op& op)
      : cublas_(std::move(cublas)), matrices_(matrices(op)), beta_(op.add ? 1 : 0) {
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
      lt.check(lt.MatrixLayoutCreate(&layout, op.dtype == DType::kF32 ? CUDA_R_32F : half, matrices_[i].rows,
                                     matrices_[i].columns, matrices_[i].rows),
               "cublasLtMatrixLayoutCreate");
      layouts_[i].reset(layout, lt.MatrixLayoutDestroy);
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

}  // namespace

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
