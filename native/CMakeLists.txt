twinfuse_library(native
  SOURCES backend.cpp direct_convolution.cu gemm.cpp gradient.cu inspector.cpp inspector_kernels.cu
          inspector_columns.cu inspector_pairs.cu inspector_sums.cu inspector_tasks.cu
          layer_norm.cu legacy_tail.cu pooling.cu statistics.cu tail.cu
          stem_forward.cu stem_offer.cpp stem_pooling.cu stem_weight_gradient.cu
  USES core gpu)
target_sources(twinfuse_native PRIVATE gram.cu partial_products.cu tensor_map.cpp tiled_conv.cpp tiled_products.cpp)

# These use instructions that only compute capability 9.0 has, so they are built for it whatever the other
# architectures are, and are offered on no other GPU.
add_library(twinfuse_hopper OBJECT tiled_conv_kernel.cu tiled_products_kernel.cu)
set_target_properties(twinfuse_hopper PROPERTIES CUDA_ARCHITECTURES OFF CUDA_VISIBILITY_PRESET hidden)
target_compile_options(twinfuse_hopper PRIVATE -gencode=arch=compute_90a,code=sm_90a)
target_include_directories(twinfuse_hopper PRIVATE ${PROJECT_BINARY_DIR}/views/native)
target_link_libraries(twinfuse_hopper PRIVATE twinfuse_core twinfuse_gpu)
twinfuse_warnings(twinfuse_hopper)
target_sources(twinfuse_native PRIVATE $<TARGET_OBJECTS:twinfuse_hopper>)
