// What every C function needs: handles, statuses in place of exceptions, and structs of any version.
#pragma once

#include <algorithm>
#include <cstring>
#include <span>

#include "base/text.hpp"
#include "twinfuse/context.hpp"
#include "twinfuse/twinfuse.h"

// NOLINTBEGIN(readability-identifier-naming): the C header names these.
struct twinfuse_context {
  twinfuse::Context context;
};
struct twinfuse_buffer {
  twinfuse::Buffer buffer;
};
struct twinfuse_layer {
  twinfuse::Layer layer;
  std::vector<twinfuse::ParameterInfo> parameters = layer.parameters();
};
struct twinfuse_plan {
  twinfuse::Plan plan;
};
// NOLINTEND(readability-identifier-naming)

namespace twinfuse::c {

// Notes the message of the exception that is being handled.
twinfuse_status status_of_exception() noexcept;

template <class Work>
twinfuse_status guarded(const Work& work) noexcept {
  try {
    work();
    return TWINFUSE_OK;
  } catch (...) {
    return status_of_exception();
  }
}

template <class T>
T& given(T* pointer, const char* name) {
  core::require(pointer != nullptr, "The argument ", name, " is null.");
  return *pointer;
}

// Stores a new handle or text, or null on failure.
template <class T, class Make>
twinfuse_status create(T** result, const char* name, const Make& make) noexcept {
  return guarded([&] {
    given(result, name) = nullptr;
    *result = make();
  });
}

// For enums whose C values are their positions, from 0 to `last`.
template <class Enum>
Enum enumerator(std::int64_t value, Enum last, const char* name) {
  core::require(value >= 0 && value <= static_cast<int>(last), "The value ", value, " is not a ", name, ".");
  return static_cast<Enum>(value);
}

// Each struct's size in the first release; these never change. Later members go at the end, and default to
// zero. No struct ends in padding, which a later member could fall into.
constexpr std::size_t first_size(const twinfuse_context_options& /*any*/) { return 104; }
constexpr std::size_t first_size(const twinfuse_context_info& /*any*/) { return 64; }
constexpr std::size_t first_size(const twinfuse_layer_options& /*any*/) { return 152; }
constexpr std::size_t first_size(const twinfuse_parameter_info& /*any*/) { return 120; }
constexpr std::size_t first_size(const twinfuse_plan_options& /*any*/) { return 80; }
constexpr std::size_t first_size(const twinfuse_plan_info& /*any*/) { return 216; }
constexpr std::size_t first_size(const twinfuse_call& /*any*/) { return 152; }

constexpr std::size_t first_size(const twinfuse_tensor_info& /*any*/) { return 112; }

void require_size(std::size_t size, std::size_t least, const char* name);

// The caller's struct, laid over the defaults. Members of a later version have to be zero.
template <class Struct>
Struct read_struct(const Struct* from, Struct defaults, const char* name) {
  const std::size_t size = given(from, name).size;
  require_size(size, first_size(defaults), name);
  const std::span bytes(reinterpret_cast<const unsigned char*>(from), size);
  const std::size_t known = std::min(size, sizeof(Struct));
  core::require(std::ranges::all_of(bytes.subspan(known), [](unsigned char byte) { return byte == 0; }),
                "The argument ", name, " sets options that twinfuse ", version(), " does not have.");
  std::memcpy(&defaults, from, known);
  return defaults;
}

// Writes as much as the caller's struct has room for, and leaves its size and any later members alone.
template <class Struct>
void write_struct(Struct* to, Struct value, const char* name) {
  value.size = given(to, name).size;
  require_size(value.size, first_size(value), name);
  std::memcpy(to, &value, std::min(value.size, sizeof(Struct)));
}

template <class Struct>
twinfuse_status initialize(Struct* options, std::size_t size, const Struct& defaults) noexcept {
  return guarded([&] {
    require_size(size, first_size(defaults), "options");
    std::memset(&given(options, "options"), 0, size);
    options->size = size;
    write_struct(options, defaults, "options");
  });
}

inline std::string text_or(const char* text, const char* otherwise) {
  return text != nullptr ? text : otherwise;
}
char* new_text(const std::string& text);

template <class Report>
char* new_report(const Report& report, std::int32_t format) {
  core::require(format == TWINFUSE_PLAIN_TEXT || format == TWINFUSE_JSON, "The value ", format,
                " is not a format.");
  return new_text(format == TWINFUSE_JSON ? to_json(report) : core::text(report));
}

DType dtype_of(std::int32_t value);
// A null tensor gives a default view.
TensorView view_of(const twinfuse_tensor* tensor);
std::vector<TensorView> views_of(const twinfuse_tensor* tensors, std::size_t count, const char* name);
twinfuse_tensor tensor_of(const TensorView& view);

}  // namespace twinfuse::c
