#include "io/header.hpp"

#include <algorithm>
#include <array>
#include <limits>
#include <nlohmann/json.hpp>
#include <set>
#include <tuple>

#include "base/quote.hpp"
#include "base/text.hpp"

namespace twinfuse::io {
namespace {

using core::require;
using Json = nlohmann::json;
using Event = Json::parse_event_t;

constexpr std::string_view kMetadataKey = "__metadata__";
// In the order of DType.
constexpr std::array<std::string_view, 7> kTypeNames{"F16", "BF16", "F32", "F64", "U8", "I32", "I64"};

std::string quote(std::string_view name) { return core::quote(name, 200); }

// `subject` is "the tensor 'name'".
Shape sizes(const Json& fields, const char* key, const std::string& subject) {
  const auto is_size = [](const Json& value) {
    return value.is_number_unsigned() &&
           value.get<std::uint64_t>() <= std::numeric_limits<std::int64_t>::max();
  };
  const auto list = fields.find(key);
  require(list != fields.end() && list->is_array() && std::all_of(list->begin(), list->end(), is_size),
          "the ", key, " of ", subject, " is not a list of whole numbers from 0 to 2^63 - 1");
  return list->get<Shape>();
}

Entry parse_entry(const std::string& name, const Json& fields) {
  const std::string subject = "the tensor " + quote(name);
  const auto type = fields.find("dtype");
  require(type != fields.end() && type->is_string(), subject, " has no dtype");
  const auto type_name = type->get<std::string>();
  const auto* known = std::ranges::find(kTypeNames, type_name);
  require(known != kTypeNames.end(), subject, " has the type ", quote(type_name),
          ", and only F16, BF16, F32, F64, U8, I32 and I64 are supported");
  const auto dtype = static_cast<DType>(known - kTypeNames.begin());
  const Shape shape = sizes(fields, "shape", subject), offsets = sizes(fields, "data_offsets", subject);
  require(offsets.size() == 2 && offsets[0] <= offsets[1], "the data_offsets of ", subject, " are ",
          core::shape_text(offsets), ", which is not a beginning and an end");
  std::int64_t count = 1;
  bool fits = true;
  for (const std::int64_t extent : shape) fits = fits && !__builtin_mul_overflow(count, extent, &count);
  require(fits && count <= kMaxElements, subject, " has the shape ", core::shape_text(shape),
          ", over the limit of 2^31 - 1 elements");
  const std::int64_t bytes = offsets[1] - offsets[0];
  require(bytes == count * static_cast<std::int64_t>(size_of(dtype)), subject, " has ", bytes,
          " bytes, which does not match its shape ", core::shape_text(shape), " in ", type_name);
  return {name, dtype, shape, static_cast<std::uint64_t>(offsets[0]), static_cast<std::uint64_t>(offsets[1])};
}

// Takes each entry as the parser finishes it, so that a bad header is refused before it fills memory.
class EntryCollector {
 public:
  explicit EntryCollector(Header& header) : header_(header) {}

  bool operator()(int depth, Event event, const Json& value) {
    const bool opens = event == Event::object_start || event == Event::array_start;
    require(depth < 3 || !opens, "its header is nested more deeply than the limit of 3 levels");
    if (depth == 0) {
      require(event == Event::object_start || event == Event::object_end, "its header is not a JSON object");
    } else if (depth == 1) {
      return top_level(event, value);
    } else if (name_ == kMetadataKey) {
      metadata(event, value);
    } else if (depth == 3) {
      require(++listed_ <= kMaxRank, subject_, " has a list of more than the limit of ", kMaxRank, " values");
    } else if (event == Event::key) {
      require(++fields_ <= kMaxFields, subject_, " has more than the limit of ", kMaxFields, " fields");
      listed_ = 0;
    }
    return true;
  }

 private:
  bool top_level(Event event, const Json& value) {
    if (event == Event::key) {
      name_ = value.get<std::string>();
      subject_ = "the entry " + quote(name_);
      fields_ = 0;
      require(names_.insert(name_).second, "its header has ", subject_, " twice");
    } else if (event == Event::object_end) {
      if (name_ == kMetadataKey) return false;
      require(header_.entries.size() < kMaxTensors, "it has more than the limit of ", kMaxTensors,
              " tensors");
      header_.entries.push_back(parse_entry(name_, value));
      return false;
    } else {
      require(
          event == Event::object_start || (event == Event::value && value.is_null() && name_ == kMetadataKey),
          subject_, " is not a JSON object");
    }
    return true;
  }

  void metadata(Event event, const Json& value) {
    if (event == Event::key) {
      require(++fields_ <= kMaxMetadata, "it has more than the limit of ", kMaxMetadata, " metadata entries");
      key_ = value.get<std::string>();
    } else {
      require(event == Event::value && value.is_string(), "the metadata ", quote(key_), " is not a string");
      header_.metadata[key_] = value.get<std::string>();
    }
  }

  Header& header_;
  std::set<std::string> names_;
  std::string name_, subject_, key_;
  std::size_t fields_ = 0, listed_ = 0;
};

}  // namespace

void require_within_limits(std::uint64_t file_bytes, std::uint64_t header_bytes) {
  require(header_bytes <= kMaxHeaderBytes, "it is not a safetensors file, or its header of ", header_bytes,
          " bytes is over the limit of ", kMaxHeaderBytes);
  require(file_bytes <= kMaxFileBytes, "it has ", file_bytes, " bytes, over the limit of ", kMaxFileBytes);
}

Header parse_header(const std::string& json, std::uint64_t data_bytes) {
  Header header;
  const bool valid = !Json::parse(json, EntryCollector(header), /*allow_exceptions=*/false).is_discarded();
  require(valid, "its header is not valid JSON");
  std::ranges::sort(header.entries, {}, [](const Entry& entry) { return std::tie(entry.begin, entry.end); });
  std::uint64_t filled = 0;
  for (const Entry& entry : header.entries) {
    require(entry.end <= data_bytes, "the tensor ", quote(entry.name), " ends at byte ", entry.end,
            " of only ", data_bytes, " bytes of data, so the file is cut short or its offsets are wrong");
    require(entry.begin >= filled, "the tensor ", quote(entry.name), " overlaps the one before it");
    require(entry.begin == filled, "there is a gap before the tensor ", quote(entry.name));
    filled = entry.end;
  }
  require(filled == data_bytes, "its last ", data_bytes - filled, " bytes belong to no tensor");
  return header;
}

Header lay_out(const TensorFile& file) {
  Header header{.metadata = file.metadata};
  std::uint64_t filled = 0;
  for (const std::size_t width : {8, 4, 2, 1}) {
    for (const auto& [name, tensor] : file.tensors) {
      if (size_of(tensor.dtype) != width) continue;
      require(name != kMetadataKey, "a tensor cannot be named '", name,
              "', which the format keeps for itself");
      header.entries.push_back({name, tensor.dtype, tensor.shape, filled, filled + tensor.bytes.size()});
      filled += tensor.bytes.size();
    }
  }
  return header;
}

std::string header_text(const Header& header) {
  Json json = Json::object();
  if (!header.metadata.empty()) json[std::string(kMetadataKey)] = header.metadata;
  for (const Entry& entry : header.entries) {
    json[entry.name] = {{"dtype", kTypeNames[static_cast<std::size_t>(entry.dtype)]},
                        {"shape", entry.shape},
                        {"data_offsets", {entry.begin, entry.end}}};
  }
  std::string text = json.dump(-1, ' ', false, Json::error_handler_t::replace);
  text.resize((text.size() + 7) / 8 * 8, ' ');
  require(text.size() <= kMaxHeaderBytes, "the names and metadata take ", text.size(),
          " bytes, over the limit of ", kMaxHeaderBytes);
  const std::uint64_t data_bytes = header.entries.empty() ? 0 : header.entries.back().end;
  require_within_limits(sizeof(std::uint64_t) + text.size() + data_bytes, text.size());
  parse_header(text, data_bytes);
  return text;
}

}  // namespace twinfuse::io
