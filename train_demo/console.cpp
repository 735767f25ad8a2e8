#include "train_demo/console.hpp"

#include <sys/ioctl.h>
#include <unistd.h>

#include <cstdlib>
#include <iomanip>
#include <iostream>

#include "train_demo/errors.hpp"

namespace train {
namespace {

constexpr double kSecondsBetweenBars = 0.1;
constexpr double kSecondsBetweenLines = 10;
constexpr int kBarWidth = 20;
constexpr int kUsualColumns = 80;
constexpr std::string_view kEraseLine = "\r\033[K";

}  // namespace

Console Console::standard() {
  const char* const terminal = std::getenv("TERM");
  const bool dumb = terminal != nullptr && std::string_view(terminal) == "dumb";
  if (dumb || isatty(STDERR_FILENO) == 0) return {std::cerr, 0};
  winsize size{};
  const bool known = ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0;
  return {std::cerr, known ? size.ws_col : kUsualColumns};
}

void Console::say(std::string_view message) {
  if (rank_ <= 0) print(message);
}

void Console::warn(std::string_view message) {
  print(rank_ < 0 ? message : text("Rank ", rank_, ": ", message));
}

void Console::print(std::string_view message) {
  out_ << text(bar_shown_ ? kEraseLine : "", message, message.ends_with('\n') ? "" : "\n") << std::flush;
  bar_shown_ = false;
  since_output_ = {};
}

void Console::progress(std::string_view title, std::int64_t done, std::int64_t total,
                       std::string_view details) {
  if (rank_ > 0) return;
  const double quiet = since_output_.seconds();
  if (columns_ == 0) {
    if (quiet >= kSecondsBetweenLines) say(text(title, ", step ", done, "/", total, ": ", details));
    return;
  }
  if (bar_shown_ && quiet < kSecondsBetweenBars) return;
  std::string bar(kBarWidth * done / total, '#');
  bar.resize(kBarWidth, '.');
  // A line that wraps cannot be erased.
  const std::string line =
      text(title, " [", bar, "] ", done, "/", total, " ", details).substr(0, columns_ - 1);
  out_ << text(kEraseLine, line) << std::flush;
  bar_shown_ = true;
  since_output_ = {};
}

std::string fixed(double value, int digits) { return text(std::fixed, std::setprecision(digits), value); }

}  // namespace train
