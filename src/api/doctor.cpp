#include "twinfuse/doctor.hpp"

#include <algorithm>
#include <array>

#include "api/json.hpp"
#include "base/text.hpp"
#include "compat/select/survey.hpp"

namespace twinfuse {
namespace {

using core::text;

constexpr std::size_t kCellWidth = 16;

// With at least two spaces after it.
std::string padded(std::string_view word, std::size_t width) {
  return text(word, std::string(std::max(width, word.size() + 2) - word.size(), ' '));
}

void print_line(std::ostream& out, const std::string& line) {
  out << line.substr(0, line.find_last_not_of(' ') + 1) << "\n";
}

void print_components(std::ostream& out, const std::vector<Component>& components) {
  std::size_t width = 0;
  for (const Component& each : components) width = std::max(width, each.name.size() + 2);
  for (const Component& each : components) {
    const char* absent = each.path.empty() ? "missing" : "unusable";
    out << "  " << padded(each.name, width) << (each.found.empty() ? absent : each.found)
        << (each.path.empty() ? "" : text(" (", each.path, ")")) << "\n";
    if (!each.problem.empty()) out << "  " << padded("", width) << "problem: " << each.problem << "\n";
  }
}

// Cells with the same reason share a note.
void print_fusions(std::ostream& out, const std::vector<FusionRow>& rows) {
  if (rows.empty()) return;
  std::size_t width = 0;
  for (const FusionRow& row : rows) width = std::max(width, row.fusion.size() + 2);
  std::string heading = "  " + padded("", width);
  for (const FusionCell& cell : rows.front().cells) {
    heading += padded(text(cell.backend, " ", to_string(cell.dtype)), kCellWidth);
  }
  print_line(out, heading);

  std::vector<std::string> notes;
  const auto number_of = [&](const std::string& note) {
    if (std::ranges::count(notes, note) == 0) notes.push_back(note);
    return std::ranges::find(notes, note) - notes.begin() + 1;
  };
  for (const FusionRow& row : rows) {
    std::string line = "  " + padded(row.fusion, width);
    for (const FusionCell& cell : row.cells) {
      std::string entry(to_string(cell.support));
      if (!cell.reason.empty()) {
        entry += text(" [", number_of(text(cell.plan, cell.plan.empty() ? "" : ": ", cell.reason)), "]");
      }
      line += padded(entry, kCellWidth);
    }
    print_line(out, line);
  }
  out << "\nThe prologue is a scale, a bias and a ReLU on the convolution's input. Where a fusion is refused "
         "or\n"
         "wrong, layers run its parts instead.\n";
  if (!notes.empty()) out << "\n";
  for (std::size_t i = 0; i < notes.size(); ++i) out << "  [" << i + 1 << "] " << notes[i] << "\n";
}

}  // namespace

std::string_view to_string(Support support) {
  static constexpr std::array<std::string_view, 3> kNames{"works", "refused", "wrong"};
  return kNames.at(static_cast<std::size_t>(support));
}

Diagnosis diagnose(int device) {
  Diagnosis diagnosis{.version = std::string(version()), .components = compat::survey_components(device)};
  const auto survey = [&](const compat::Platform& platform, const std::string& remark) {
    diagnosis.on_gpu = platform.device->is_gpu();
    diagnosis.device = platform.device->description() + (remark.empty() ? "" : text(" (", remark, ")"));
    diagnosis.fusions =
        compat::survey_fusions(platform, diagnosis.on_gpu ? std::vector<std::string>{"legacy", "graph"}
                                                          : std::vector<std::string>{"reference"});
  };
  try {
    const compat::Platform platform = compat::open_platform(BackendChoice::kAuto, device);
    survey(platform, platform.remark);
  } catch (const Error& error) {
    // A GPU that is full, or whose cuDNN does not start, is what a doctor is called for.
    if (error.code() == ErrorCode::kInvalidArgument) throw;
    survey(compat::open_platform(BackendChoice::kReference, device), text("the GPU failed: ", error.what()));
  }
  return diagnosis;
}

std::ostream& operator<<(std::ostream& out, const Diagnosis& diagnosis) {
  out << "twinfuse " << diagnosis.version << "\n";
  print_components(out, diagnosis.components);
  out << "\nFusions on " << diagnosis.device << "\n";
  if (!diagnosis.on_gpu)
    out << "The legacy and graph backends need a GPU with cuDNN 9, so they were not tried.\n";
  out << "\n";
  print_fusions(out, diagnosis.fusions);
  return out;
}

std::string to_json(const Diagnosis& diagnosis) {
  Json components = Json::array(), fusions = Json::array();
  for (const Component& each : diagnosis.components) {
    components.push_back(
        {{"name", each.name}, {"found", each.found}, {"path", each.path}, {"problem", each.problem}});
  }
  for (const FusionRow& row : diagnosis.fusions) {
    for (const FusionCell& cell : row.cells) {
      fusions.push_back({{"fusion", row.fusion},
                         {"backend", cell.backend},
                         {"dtype", to_string(cell.dtype)},
                         {"support", to_string(cell.support)},
                         {"op", cell.op},
                         {"plan", cell.plan},
                         {"reason", cell.reason}});
    }
  }
  const Json all{{"version", diagnosis.version},
                 {"components", components},
                 {"on_gpu", diagnosis.on_gpu},
                 {"device", diagnosis.device},
                 {"fusions", fusions}};
  return json_line(all);
}

}  // namespace twinfuse
