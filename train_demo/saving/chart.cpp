#include "train_demo/saving/chart.hpp"

#include <algorithm>
#include <cmath>

#include "train_demo/console.hpp"
#include "train_demo/errors.hpp"

namespace train {
namespace {

constexpr int kWidth = 720, kPanelHeight = 200, kFooterHeight = 20;
constexpr int kLeft = 64, kRight = kWidth - 32, kTop = 36, kBottom = kPanelHeight - 28;
constexpr std::size_t kMostPoints = 1000;
constexpr std::size_t kMostDots = 60;

struct Point {
  double step = 0;
  double value = 0;
};

struct Panel {
  const char* title;
  const char* colour;
  const char* when_empty;
  std::vector<Point> points = {};
  std::optional<double> limit = std::nullopt;  // Drawn as a dashed line. What is not finite is far above it.
};

// Runs from zero to a round number.
struct Axis {
  Axis(double largest, double smallest_tick) {
    constexpr double kTicks = 5;
    const double rough = std::max(largest / kTicks, smallest_tick);
    const double power = std::pow(10, std::floor(std::log10(rough)));
    tick = power * (rough <= power ? 1 : rough <= 2 * power ? 2 : rough <= 5 * power ? 5 : 10);
    ticks = std::max(1, static_cast<int>(std::ceil(largest / tick)));
  }

  double place(double value, int from, int to) const {
    return from + (to - from) * std::clamp(value / (tick * ticks), 0.0, 1.0);
  }

  double tick = 1;
  int ticks = 1;
};

// The largest of each run of points, so that no spike is lost.
std::vector<Point> thinned(const std::vector<Point>& points) {
  const std::size_t run = (points.size() + kMostPoints - 1) / kMostPoints;
  std::vector<Point> kept;
  for (std::size_t first = 0; first < points.size(); first += run) {
    const auto some = std::span(points).subspan(first, std::min(run, points.size() - first));
    kept.push_back(*std::ranges::max_element(some, {}, &Point::value));
  }
  return kept;
}

std::string label(double x, double y, const char* anchor, const std::string& words) {
  return text(R"(<text x=")", fixed(x, 1), R"(" y=")", fixed(y, 1), R"(" text-anchor=")", anchor, R"(">)",
              words, "</text>\n");
}

std::string rule(double y, const char* style) {
  return text(R"(<path d="M)", kLeft, " ", fixed(y, 1), "H", kRight, R"(" )", style, "/>\n");
}

std::string draw_panel(const Panel& panel, const Axis& steps) {
  std::string svg =
      text(R"(<g font-weight="bold">)", label(kLeft, kTop - 14, "start", panel.title), "</g>\n");
  if (panel.points.empty()) return svg + label(kWidth / 2.0, kPanelHeight / 2.0, "middle", panel.when_empty);

  double largest = panel.limit.value_or(0);
  for (const Point& point : panel.points) {
    largest = std::max(largest, std::isfinite(point.value) ? point.value : 2 * panel.limit.value_or(0));
  }
  const Axis values(largest, 1e-6);
  const auto x = [&](double step) { return steps.place(step, kLeft, kRight); };
  const auto y = [&](double value) { return values.place(value, kBottom, kTop); };
  for (int i = 0; i <= values.ticks; ++i) {
    const double value = i * values.tick;
    svg += rule(y(value), R"(stroke="#ddd")") + label(kLeft - 8, y(value) + 4, "end", text(value));
  }
  for (int i = 0; i <= steps.ticks; ++i)
    svg += label(x(i * steps.tick), kBottom + 18, "middle", fixed(i * steps.tick, 0));
  if (panel.limit) svg += rule(y(*panel.limit), R"(stroke="#c00" stroke-dasharray="6 4")");

  std::string line;
  for (const Point& point : thinned(panel.points)) {
    const std::string across = fixed(x(point.step), 1), down = fixed(y(point.value), 1);
    line += text(line.empty() ? "" : " ", across, ",", down);
    if (panel.points.size() <= kMostDots)
      svg +=
          text(R"(<circle cx=")", across, R"(" cy=")", down, R"(" r="2.5" fill=")", panel.colour, "\"/>\n");
  }
  return svg + text(R"(<polyline fill="none" stroke-width="1.5" stroke=")", panel.colour, R"(" points=")",
                    line, "\"/>\n");
}

}  // namespace

std::string draw_chart(std::span<const Metrics> metrics) {
  Panel loss{"Training loss", "#1f66b0", "No steps yet"};
  Panel accuracy{"Test accuracy, in percent", "#2a8540", "No test yet"};
  Panel distance{"Distance between the backends, as a share of the tolerance",
                 "#b05f00",
                 "No checks; see --check-every",
                 {},
                 1};
  double last_step = 1;
  for (const Metrics& each : metrics) {
    const auto step = static_cast<double>(each.step);
    last_step = std::max(last_step, step);
    if (std::isfinite(each.loss)) loss.points.push_back({step, each.loss});
    if (each.test_accuracy)
      accuracy.points.push_back({step, 100 * std::clamp(*each.test_accuracy, 0.0, 1.0)});
    if (each.distance)
      distance.points.push_back({step, std::isnan(*each.distance) ? INFINITY : *each.distance});
  }

  const Axis steps(last_step, 1);
  constexpr int kHeight = 3 * kPanelHeight + kFooterHeight;
  std::string svg =
      text(R"(<svg xmlns="http://www.w3.org/2000/svg" width=")", kWidth, R"(" height=")", kHeight,
           R"(" viewBox="0 0 )", kWidth, " ", kHeight, R"(" font-family="sans-serif" font-size="12">)", "\n",
           R"(<rect width="100%" height="100%" fill="white"/>)", "\n");
  int top = 0;
  for (const Panel* panel : {&loss, &accuracy, &distance}) {
    svg += text("<g transform=\"translate(0 ", top, ")\">\n", draw_panel(*panel, steps), "</g>\n");
    top += kPanelHeight;
  }
  return svg + label(kWidth / 2.0, top + 10, "middle", "Step") + "</svg>\n";
}

}  // namespace train
