#include <filesystem>
#include <random>

#include "api/impl.hpp"
#include "base/text.hpp"

namespace twinfuse {
namespace {

// The layer's name is the user's text, so only its plain characters go into the file's.
std::string write_new_replay(const std::filesystem::path& directory, const Replay& replay,
                             std::string layer) {
  constexpr std::size_t kLongest = 100;
  layer.resize(std::min(layer.size(), kLongest));
  for (char& letter : layer) letter = std::isalnum(static_cast<unsigned char>(letter)) != 0 ? letter : '_';
  std::error_code error;
  std::filesystem::create_directories(directory, error);
  std::filesystem::path path;
  do {
    path = directory / core::text(layer, "-", std::hex, std::random_device()(), ".safetensors");
  } while (std::filesystem::exists(path, error));
  write_replay(path, replay);
  return path.string();
}

std::shared_ptr<Context::Impl> open(const ContextOptions& options) {
  core::require(options.check_every >= 0, "The option check_every is ", options.check_every,
                "; it must be 0 or more.");
  return std::make_shared<Context::Impl>(compat::open_platform(options.backend, options.device), options);
}

}  // namespace

Context::Impl::Impl(compat::Platform on, ContextOptions with) : Engine(std::move(on), std::move(with)) {
  platform.device->use_allocator(options.allocator);
  write_replay = [this](const Replay& replay, const std::string& layer) {
    return write_new_replay(options.replay_directory, replay, layer);
  };
}

std::string_view version() { return TWINFUSE_VERSION; }

Context::Context(const ContextOptions& options) : Context(open(options)) {}

Context::Context(std::shared_ptr<Impl> impl) : impl_(std::move(impl)) {}

Plan Context::plan(const Layer& layer, const InputShape& input, const PlanOptions& options) const {
  return Plan(std::make_shared<const Plan::Impl>(impl_, layer, input, options));
}

BackendChoice Context::backend() const { return impl_->platform.choice; }

bool Context::on_gpu() const { return impl_->platform.device->is_gpu(); }

std::string Context::device_description() const {
  const compat::Platform& platform = impl_->platform;
  return platform.remark.empty() ? platform.description()
                                 : core::text(platform.description(), " (", platform.remark, ")");
}

bool Context::check_due(std::int64_t step) const {
  return impl_->options.check_every > 0 && step % impl_->options.check_every == 0;
}

CheckSummary Context::check_summary() const { return impl_->checker.summary(); }

std::optional<double> Context::take_check_distance() const { return impl_->checker.take_distance(); }

Buffer Context::allocate(std::size_t bytes) const {
  core::Device& device = *impl_->platform.device;
  const core::Device::Scope scope(device);
  Buffer buffer = device.allocate(bytes);
  if (bytes == 0) return buffer;
  // Not the device's own stream, which another thread may be capturing to time a plan.
  device.fill(buffer.data(), 0, bytes, nullptr);
  device.synchronize(nullptr);
  return buffer;
}

void Context::copy(void* to, const void* from, std::size_t bytes, Stream stream) const {
  if (bytes == 0) return;
  core::require(to != nullptr && from != nullptr, "A pointer given to copy is null.");
  const core::Device::Scope scope(*impl_->platform.device);
  impl_->platform.device->copy(to, from, bytes, stream);
}

void Context::synchronize(Stream stream) const {
  const core::Device::Scope scope(*impl_->platform.device);
  impl_->platform.device->synchronize(stream);
}

MemoryUse Context::memory_use() const { return impl_->platform.device->memory_use(); }

void Context::reset_peak_memory() const { impl_->platform.device->reset_peak_memory(); }

}  // namespace twinfuse
