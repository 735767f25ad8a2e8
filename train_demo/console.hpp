#pragma once

#include <cstdint>
#include <ostream>
#include <string>
#include <string_view>

#include "train_demo/stopwatch.hpp"

namespace train {

// Messages and progress: a bar that is redrawn on a terminal, and a plain line now and then elsewhere.
class Console {
 public:
  // `columns` is the terminal's width, or zero if `out` is not a terminal.
  Console(std::ostream& out, int columns) : out_(out), columns_(columns) {}
  // On stderr.
  static Console standard();

  // For one of several ranks.
  void set_rank(int rank) { rank_ = rank; }

  // Takes the bar's place, if there is one, and ends the line.
  void say(std::string_view message);
  // The same from any rank, which it names. say() and progress() are for the first rank alone.
  void warn(std::string_view message);
  void progress(std::string_view title, std::int64_t done, std::int64_t total, std::string_view details);

 private:
  void print(std::string_view message);

  std::ostream& out_;
  int columns_;
  int rank_ = -1;
  bool bar_shown_ = false;
  Stopwatch since_output_;
};

// With that many digits after the point.
std::string fixed(double value, int digits);

}  // namespace train
