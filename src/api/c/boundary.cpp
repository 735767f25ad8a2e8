#include "api/c/boundary.hpp"

namespace twinfuse::c {
namespace {

thread_local std::string last_error;

twinfuse_status note(twinfuse_status status, const char* message) noexcept {
  try {
    last_error = message;
  } catch (const std::bad_alloc&) {
    last_error.clear();
  }
  return status;
}

twinfuse_status status_of(ErrorCode code) {
  switch (code) {
    case ErrorCode::kInvalidArgument:
      return TWINFUSE_INVALID_ARGUMENT;
    case ErrorCode::kUnavailable:
      return TWINFUSE_UNAVAILABLE;
    case ErrorCode::kUnsupported:
      return TWINFUSE_UNSUPPORTED;
    case ErrorCode::kOutOfMemory:
      return TWINFUSE_OUT_OF_MEMORY;
    case ErrorCode::kMismatch:
      return TWINFUSE_MISMATCH;
    case ErrorCode::kDevice:
      return TWINFUSE_DEVICE_ERROR;
    case ErrorCode::kIo:
      return TWINFUSE_IO_ERROR;
  }
  return TWINFUSE_INTERNAL_ERROR;
}

}  // namespace

twinfuse_status status_of_exception() noexcept {
  try {
    throw;
  } catch (const Error& error) {
    return note(status_of(error.code()), error.what());
  } catch (const std::bad_alloc&) {
    return note(TWINFUSE_OUT_OF_MEMORY, "The host is out of memory.");
  } catch (const std::exception& error) {
    return note(TWINFUSE_INTERNAL_ERROR, error.what());
  } catch (...) {
    return note(TWINFUSE_INTERNAL_ERROR, "A callback threw an exception.");
  }
}

void require_size(std::size_t size, std::size_t least, const char* name) {
  constexpr std::size_t kMost = 4096;  // Anything larger is an uninitialized struct.
  core::require(size >= least && size <= kMost, "The argument ", name, " gives its size as ", size,
                ". Start it from its _INIT macro.");
}

char* new_text(const std::string& text) {
  return static_cast<char*>(std::memcpy(new char[text.size() + 1], text.c_str(), text.size() + 1));
}

DType dtype_of(std::int32_t value) { return enumerator(value, DType::kF64, "dtype"); }

TensorView view_of(const twinfuse_tensor* tensor) {
  if (tensor == nullptr || (tensor->rank == 0 && tensor->data == nullptr)) return {};
  const int rank = tensor->rank;
  core::require(rank >= 1 && rank <= TWINFUSE_MAX_RANK, "A tensor has rank ", rank, "; it must be 1 to 4.");
  return {tensor->data, dtype_of(tensor->dtype), Shape(tensor->shape, tensor->shape + rank),
          Shape(tensor->strides, tensor->strides + (tensor->strided != 0 ? rank : 0))};
}

std::vector<TensorView> views_of(const twinfuse_tensor* tensors, std::size_t count, const char* name) {
  std::vector<TensorView> views;
  if (count == 0) return views;
  views.reserve(count);
  for (const twinfuse_tensor& tensor : std::span(&given(tensors, name), count))
    views.push_back(view_of(&tensor));
  return views;
}

twinfuse_tensor tensor_of(const TensorView& view) {
  twinfuse_tensor tensor{.data = view.data,
                         .dtype = static_cast<std::int32_t>(view.dtype),
                         .rank = static_cast<std::int32_t>(view.shape.size()),
                         .strided = view.strides.empty() ? 0 : 1};
  std::ranges::copy(view.shape, tensor.shape);
  std::ranges::copy(view.strides, tensor.strides);
  return tensor;
}

}  // namespace twinfuse::c

const char* twinfuse_version() { return TWINFUSE_VERSION; }

const char* twinfuse_last_error() { return twinfuse::c::last_error.c_str(); }

void twinfuse_free_text(char* text) { delete[] text; }  // NOLINT(readability-non-const-parameter)
