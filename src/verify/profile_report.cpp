// A profile as tables, and as JSON.
#include <algorithm>
#include <iomanip>

#include "api/json.hpp"
#include "base/text.hpp"
#include "ops/op_name.hpp"
#include "twinfuse/profile.hpp"

namespace twinfuse {
namespace {

using core::text;

struct Sum {
  std::string kind;
  int count = 0;
  double microseconds = 0;
  double roofline_microseconds = 0;

  void add(const OpProfile& op) {
    ++count;
    microseconds += op.microseconds;
    roofline_microseconds += op.roofline_microseconds;
  }
  double gap() const { return microseconds - roofline_microseconds; }
};

Sum total_of(const Profile& profile) {
  Sum total{"all"};
  for (const OpProfile& op : profile.ops) total.add(op);
  return total;
}

// A kind is an op with its fusions, without its shape. The largest gap comes first.
std::vector<Sum> sums_by_kind(const Profile& profile) {
  std::vector<Sum> sums;
  for (const OpProfile& op : profile.ops) {
    const std::string kind = core::short_name(op.op);
    const auto found = std::ranges::find(sums, kind, &Sum::kind);
    (found == sums.end() ? sums.emplace_back(Sum{kind}) : *found).add(op);
  }
  std::ranges::stable_sort(sums, std::greater(), &Sum::gap);
  return sums;
}

std::string fixed(double value, int decimals) { return text(std::fixed, std::setprecision(decimals), value); }

std::string column(const std::string& cell) { return text(std::setw(10), cell); }

// Time, share, roofline and their ratio. `unit` is in microseconds.
std::string columns(double microseconds, double roofline, double total, double unit, int decimals) {
  return column(fixed(microseconds / unit, decimals)) +
         column(total > 0 ? fixed(100 * microseconds / total, 1) + "%" : "-") +
         column(fixed(roofline / unit, decimals)) +
         column(roofline > 0 ? fixed(microseconds / roofline, 2) : "-");
}

std::string headings(const char* unit) {
  return column(unit) + column("share") + column("roofline") + column("ratio");
}

// A ratio without a roofline is not finite, and so becomes null.
Json with_times(Json object, double microseconds, double roofline, double total) {
  object.update({{"microseconds", microseconds},
                 {"share", microseconds / total},
                 {"roofline_microseconds", roofline},
                 {"ratio", microseconds / roofline}});
  return object;
}

}  // namespace

std::ostream& operator<<(std::ostream& out, const Profile& profile) {
  const Sum total = total_of(profile);
  out << profile.spec << "\nprofile on " << profile.device << "\nroofline: the longer of bytes at "
      << fixed(profile.bytes_per_second / 1e9, 1) << " GB/s (measured by a copy) and flops at "
      << fixed(profile.flops_per_second / 1e12, 3) << " TFLOP/s (measured by a matrix product)\n";
  if (profile.event_microseconds > 0)
    out << "each op's time is without the " << fixed(profile.event_microseconds, 1)
        << " us that timing adds\n";

  for (std::size_t i = 0; i < profile.ops.size(); ++i) {
    const OpProfile& op = profile.ops[i];
    if (i == 0 || op.backward != profile.ops[i - 1].backward)
      out << '\n' << headings("us") << (op.backward ? "  backward\n" : "  forward\n");
    out << columns(op.microseconds, op.roofline_microseconds, total.microseconds, 1, 1) << "  " << op.layer
        << (op.layer.empty() ? "" : ": ") << op.op
        << (op.backend.empty() ? "" : text(" -- ", op.backend, ": ", op.plan)) << '\n';
  }

  out << '\n' << headings("ms") << column("gap ms") << column("count") << "  kind\n";
  std::vector<Sum> sums = sums_by_kind(profile);
  sums.push_back(total);
  for (const Sum& sum : sums) {
    out << columns(sum.microseconds, sum.roofline_microseconds, total.microseconds, 1000, 3)
        << column(fixed(sum.gap() / 1000, 3)) << column(text(sum.count)) << "  " << sum.kind << '\n';
  }
  return out << "\nAs they normally run, the calls take " << fixed(profile.microseconds / 1000, 3)
             << " ms.\n";
}

std::string to_json(const Profile& profile) {
  const double total = total_of(profile).microseconds;
  Json ops = Json::array(), kinds = Json::array();
  for (const OpProfile& op : profile.ops) {
    ops.push_back(with_times({{"layer", op.layer},
                              {"op", op.op},
                              {"backward", op.backward},
                              {"backend", op.backend},
                              {"plan", op.plan},
                              {"bytes", op.bytes},
                              {"flops", op.flops}},
                             op.microseconds, op.roofline_microseconds, total));
  }
  for (const Sum& sum : sums_by_kind(profile)) {
    kinds.push_back(with_times({{"kind", sum.kind}, {"count", sum.count}}, sum.microseconds,
                               sum.roofline_microseconds, total));
  }
  const Json object{{"spec", profile.spec},
                    {"device", profile.device},
                    {"bytes_per_second", profile.bytes_per_second},
                    {"flops_per_second", profile.flops_per_second},
                    {"microseconds", profile.microseconds},
                    {"event_microseconds", profile.event_microseconds},
                    {"ops", ops},
                    {"kinds", kinds}};
  return json_line(object);
}

}  // namespace twinfuse
