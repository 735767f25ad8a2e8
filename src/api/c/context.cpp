// The C functions for contexts and their memory.
#include "api/c/boundary.hpp"

using namespace twinfuse;
using namespace twinfuse::c;

namespace {

ContextOptions options_of(const twinfuse_context_options& from) {
  ContextOptions options{
      .backend = enumerator(from.backend, BackendChoice::kReference, "backend"),
      .device = from.device,
      .tune = from.tune != 0,
      .tf32 = from.tf32 != 0,
      .deterministic = from.deterministic != 0,
      .check_every = from.check_every,
      .on_mismatch = enumerator(from.on_mismatch, OnMismatch::kBan, "response to a mismatch"),
      .replay_directory = text_or(from.replay_directory, ""),
      .fault = {enumerator(from.fault, PlantedFault::Kind::kWrongWiring, "fault"),
                text_or(from.fault_layer, "")}};
  if (from.cache_directory != nullptr) options.cache_directory = from.cache_directory;
  if (from.log != nullptr) {
    options.log = [from](LogLevel level, const std::string& message) {
      from.log(from.user, static_cast<std::int32_t>(level), message.c_str());
    };
  }
  if (from.allocate != nullptr)
    options.allocator.allocate = [from](std::size_t bytes) { return from.allocate(from.user, bytes); };
  if (from.release != nullptr)
    options.allocator.release = [from](void* data) { from.release(from.user, data); };
  return options;
}

}  // namespace

twinfuse_status twinfuse_context_options_init(twinfuse_context_options* options, size_t size) {
  return initialize(options, size, TWINFUSE_CONTEXT_OPTIONS_INIT);
}

twinfuse_status twinfuse_context_create(const twinfuse_context_options* options, twinfuse_context** context) {
  return create(context, "context", [&] {
    constexpr twinfuse_context_options kDefaults = TWINFUSE_CONTEXT_OPTIONS_INIT;
    return new twinfuse_context{
        Context(options_of(options == nullptr ? kDefaults : read_struct(options, kDefaults, "options")))};
  });
}

void twinfuse_context_destroy(twinfuse_context* context) { delete context; }

twinfuse_status twinfuse_context_get_info(const twinfuse_context* context, twinfuse_context_info* info) {
  return guarded([&] {
    const Context& of = given(context, "context").context;
    const MemoryUse memory = of.memory_use();
    const CheckSummary checks = of.check_summary();
    write_struct(info,
                 {.backend = static_cast<std::int32_t>(of.backend()),
                  .on_gpu = of.on_gpu() ? 1 : 0,
                  .bytes = memory.bytes,
                  .peak_bytes = memory.peak_bytes,
                  .comparisons = checks.comparisons,
                  .mismatches = checks.mismatches,
                  .skipped = checks.skipped,
                  .range_warnings = checks.range_warnings},
                 "info");
  });
}

twinfuse_status twinfuse_context_describe(const twinfuse_context* context, char** text) {
  return create(text, "text",
                [&] { return new_text(given(context, "context").context.device_description()); });
}

int32_t twinfuse_check_due(const twinfuse_context* context, int64_t step) {
  return context != nullptr && context->context.check_due(step) ? 1 : 0;
}

twinfuse_status twinfuse_check_report(const twinfuse_context* context, int32_t format, char** text) {
  return create(text, "text",
                [&] { return new_report(given(context, "context").context.check_summary(), format); });
}

twinfuse_status twinfuse_buffer_create(const twinfuse_context* context, size_t bytes,
                                       twinfuse_buffer** buffer) {
  return create(buffer, "buffer",
                [&] { return new twinfuse_buffer{given(context, "context").context.allocate(bytes)}; });
}

void twinfuse_buffer_destroy(twinfuse_buffer* buffer) { delete buffer; }

void* twinfuse_buffer_data(const twinfuse_buffer* buffer) {
  return buffer == nullptr ? nullptr : buffer->buffer.data();
}

twinfuse_status twinfuse_copy(const twinfuse_context* context, void* to, const void* from, size_t bytes,
                              void* stream) {
  return guarded([&] { given(context, "context").context.copy(to, from, bytes, stream); });
}

twinfuse_status twinfuse_synchronize(const twinfuse_context* context, void* stream) {
  return guarded([&] { given(context, "context").context.synchronize(stream); });
}
