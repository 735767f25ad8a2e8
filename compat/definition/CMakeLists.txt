# Headers only. The backends that run its loops see this folder and no other part of compat.
twinfuse_view(definition compat/definition)
add_library(twinfuse_definition INTERFACE)
target_include_directories(twinfuse_definition INTERFACE ${PROJECT_BINARY_DIR}/views/definition)
