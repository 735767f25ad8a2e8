// A LayerCheck as text and as JSON.
#include <algorithm>
#include <iomanip>

#include "api/json.hpp"
#include "base/text.hpp"
#include "twinfuse/verify.hpp"

namespace twinfuse {
namespace {

using core::text;

template <class Value>
std::string column(const Value& value) {
  return text(std::scientific, std::setprecision(2), std::setw(11), value);
}

std::string table(const std::vector<TensorError>& tensors) {
  int width = 6;
  for (const TensorError& row : tensors) width = std::max(width, static_cast<int>(row.tensor.size()));
  const bool stored =
      std::ranges::any_of(tensors, [](const TensorError& row) { return row.from_stored.has_value(); });
  const auto label = [&](const std::string& name) { return text("  ", std::left, std::setw(width), name); };
  std::string out = text(label("tensor"), column("error"), column("plain"), column("limit"),
                         stored ? column("to stored") : "", "\n");
  for (const TensorError& row : tensors) {
    out += label(row.tensor) + column(row.error) + column(row.plain_error) + column(row.limit);
    if (stored) out += row.from_stored ? column(*row.from_stored) : column("-");
    out += row.passed ? "\n" : "  WRONG\n";
  }
  return out;
}

// Who is off, in the tensors that the file holds.
std::string comparison(const BackendCheck& one, const StoredCheck& stored) {
  const bool right =
      std::ranges::all_of(one.tensors, [](const TensorError& row) { return row.passed || !row.from_stored; });
  const std::string_view name = to_string(one.backend);
  if (right && stored.passed) return text(name, " agrees with the stored results, within rounding.");
  if (right) return text("The stored results are off; ", name, " is right here.");
  if (stored.passed) return text(name, " is off here; the stored results are right.");
  return text("Both ", name, " and the stored results are off.");
}

Json rows(const std::vector<TensorError>& tensors) {
  Json all = Json::array();
  for (const TensorError& row : tensors) {
    all.push_back({{"tensor", row.tensor},
                   {"error", row.error},
                   {"plain_error", row.plain_error},
                   {"limit", row.limit},
                   {"passed", row.passed}});
    if (row.from_stored) all.back()["from_stored"] = *row.from_stored;
  }
  return all;
}

}  // namespace

std::ostream& operator<<(std::ostream& out, const LayerCheck& check) {
  out << check.spec << "\n";
  if (!check.recorded_mismatch.empty()) out << "Saved because of this: " << check.recorded_mismatch << "\n";
  if (check.stored) {
    const StoredCheck& stored = *check.stored;
    out << "\nStored results" << (stored.backend.empty() ? "" : " of " + stored.backend)
        << (stored.device.empty() ? "" : " on " + stored.device) << "\n";
    out << "Against f64, as relative norms:\n" << table(stored.tensors);
    out << (stored.passed ? "The stored results passed.\n" : "The stored results FAILED.\n");
  }
  for (const BackendCheck& one : check.backends) {
    out << "\n" << to_string(one.backend) << " on " << one.device << "\n" << one.ops;
    out << "The whole layer against f64, as relative norms:\n" << table(one.tensors);
    if (check.stored) out << comparison(one, *check.stored) << "\n";
    out << to_string(one.backend) << (one.passed ? " passed.\n" : " FAILED.\n");
  }
  return out;
}

std::string to_json(const LayerCheck& check) {
  Json backends = Json::array();
  for (const BackendCheck& one : check.backends) {
    backends.push_back({{"backend", to_string(one.backend)},
                        {"device", one.device},
                        {"passed", one.passed},
                        {"ops", Json::parse(to_json(one.ops))},
                        {"tensors", rows(one.tensors)}});
  }
  Json all{{"spec", check.spec}, {"passed", check.passed}, {"backends", backends}};
  if (!check.recorded_mismatch.empty()) all["recorded_mismatch"] = check.recorded_mismatch;
  if (check.stored) {
    all["stored"] = {{"backend", check.stored->backend},
                     {"device", check.stored->device},
                     {"passed", check.stored->passed},
                     {"tensors", rows(check.stored->tensors)}};
  }
  return json_line(all);
}

}  // namespace twinfuse
