twinfuse_library(native
  SOURCES backend.cpp
          conv/direct_convolution.cu conv/gemm.cpp conv/partial_products.cu
          conv/depthwise/backward.cu conv/depthwise/forward.cu conv/depthwise/layout.cpp conv/depthwise/offer.cpp
          conv/halo/convolution.cu conv/halo/layout.cpp conv/halo/offer.cpp conv/halo/weight_gradient.cu
          conv/linear/kernel.cu conv/linear/offer.cpp
          conv/lines/convolution.cu conv/lines/offer.cpp conv/lines/weight_gradient.cu
          conv/lines/dense/forward.cu conv/lines/dense/layout.cpp conv/lines/dense/weight_gradient.cu
          conv/pointwise/convolution.cu conv/pointwise/gram.cu conv/pointwise/offer.cpp conv/pointwise/products.cu
          conv/pointwise/resident.cu
          conv/sm90/halo/layout.cpp conv/sm90/halo/offer.cpp conv/sm90/offer.cpp
          conv/sm90/paired_convs.cpp conv/sm90/paired_gradients.cpp
          conv/sm90/tensor_map.cpp conv/sm90/tiled_conv.cpp conv/sm90/tiled_products.cpp
          inspector/columns.cu inspector/inspector.cpp inspector/kernels.cu inspector/pairs.cu inspector/sums.cu
          inspector/tasks.cu
          norm/excitation.cu norm/gradient.cu norm/gram.cu norm/layer_norm.cu norm/legacy_tail.cu
          norm/sm90/one_launch.cpp norm/statistics.cu norm/tail.cu
          pooling/image_sums.cu pooling/pooling.cu pooling/resampling.cu
          stem/forward.cu stem/offer.cpp stem/pooling.cu stem/sm90/offer.cpp stem/weight_gradient.cu
  USES base ops device definition gpu)

# These use instructions that only compute capability 9.0 has, so they are built for it whatever the other
# architectures are, and are offered on no other GPU.
add_library(twinfuse_hopper OBJECT
  conv/sm90/halo/convolution.cu conv/sm90/halo/weight_gradient.cu
  conv/sm90/paired_convs_kernel.cu conv/sm90/paired_gradients_kernel.cu
  conv/sm90/tiled_conv_kernel.cu conv/sm90/tiled_products_kernel.cu
  norm/sm90/one_launch_kernels.cu stem/sm90/forward.cu stem/sm90/weight_gradient.cu)
set_target_properties(twinfuse_hopper PROPERTIES CUDA_ARCHITECTURES OFF CUDA_VISIBILITY_PRESET hidden UNITY_BUILD OFF)
target_compile_options(twinfuse_hopper PRIVATE -gencode=arch=compute_90a,code=sm_90a)
target_include_directories(twinfuse_hopper PRIVATE ${PROJECT_BINARY_DIR}/views/native)
target_link_libraries(twinfuse_hopper PRIVATE twinfuse_base twinfuse_ops twinfuse_device twinfuse_gpu)
twinfuse_warnings(twinfuse_hopper)
target_sources(twinfuse_native PRIVATE $<TARGET_OBJECTS:twinfuse_hopper>)
