#pragma once

#include <functional>
#include <mutex>
#include <set>
#include <string>

namespace twinfuse::shim {

// A program repeats its calls at every step, so each distinct message is written once. Any thread may use it.
class Log {
 public:
  using Sink = std::function<void(const std::string& line)>;

  explicit Log(Sink sink) : sink_(std::move(sink)) {}
  void say(const std::string& message) noexcept;

 private:
  Sink sink_;
  std::mutex mutex_;
  std::set<std::string> said_;
};

// Appends to the file; or writes to stderr, if the path is empty or cannot be opened.
Log::Sink file_sink(const std::string& path);

}  // namespace twinfuse::shim
