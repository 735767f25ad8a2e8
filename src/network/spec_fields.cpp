#include "network/spec_fields.hpp"

#include <algorithm>
#include <charconv>

#include "base/quote.hpp"
#include "base/text.hpp"

namespace twinfuse::core {
namespace {

const Words& mode_names() {
  static const Words names{"train", "frozen", "eval"};
  return names;
}

std::size_t leading_space(std::string_view rest) {
  // After ASCII's: a shell's line continuation, the no-break, narrow, thin and zero-width spaces, and a BOM.
  for (const std::string_view space : {" ", "\t", "\n", "\r", "\f", "\v", "\\\n", "\\\r", "\u00a0", "\u202f",
                                       "\u2009", "\u200b", "\ufeff"}) {
    if (rest.starts_with(space)) return space.size();
  }
  return 0;
}

}  // namespace

std::string join_words(const Words& words, std::string_view separator) {
  std::string out;
  for (const std::string& word : words) out.append(out.empty() ? "" : separator).append(word);
  return out;
}

std::string lower_case(std::string word) {
  for (char& letter : word)
    letter = letter >= 'A' && letter <= 'Z' ? static_cast<char>(letter - 'A' + 'a') : letter;
  return word;
}

std::vector<Words> split_spec(std::string_view text) {
  std::string_view rest = text;
  std::vector<Words> members(1);
  bool in_word = false;
  while (!rest.empty()) {
    const std::size_t space = leading_space(rest);
    const char letter = rest.front();
    const bool mark = letter == '=' || letter == ',';
    if (letter == ';') {
      members.emplace_back();
    } else if (space == 0) {
      if (mark || !in_word) members.back().emplace_back();
      members.back().back() += letter;
    }
    in_word = space == 0 && !mark && letter != ';';
    rest.remove_prefix(std::max<std::size_t>(space, 1));
  }
  std::erase(members, Words{});
  return members;
}

Fields::Fields(const Words& words, std::string_view keys, const Words& kinds)
    : name_(lower_case(words.front())) {
  const Words known = split_spec(keys).at(0);
  const auto is = [&](std::size_t i, std::string_view word) { return i < words.size() && words[i] == word; };
  const auto is_value = [&](std::size_t i) { return i < words.size() && !is(i, ",") && !is(i + 1, "="); };
  for (std::size_t i = 1; i < words.size();) {
    const std::string key = lower_case(words[i]);
    require(is(i + 1, "="), "Expected key=value at ", quote(key), " in the spec",
            std::ranges::count(kinds, key) > 0 ? "; put a ';' between layers." : ".");
    require(std::ranges::count(known, key) > 0, "The key ", quote(key), " is unknown for ", name_,
            ", which takes ", join_words(known, ", "), ".");
    require(!has(key), "The key ", key, " is given twice.");
    const bool names = key == "name" || key == "in" || key == "like";
    for (i += 2; is_value(i); ++i) {
      values_[key].push_back(names ? words[i] : lower_case(words[i]));
      if (!is(++i, ",")) break;
    }
    require(has(key), "The key ", key, " has no value.");
  }
}

const Words& Fields::list(const std::string& key, std::initializer_list<std::size_t> counts,
                          std::string_view form) const {
  require(has(key), "The key ", key, " is missing; ", name_, " needs it.");
  const Words& words = values_.at(key);
  require(std::ranges::count(counts, words.size()) > 0, "The key ", key, " is ",
          quote(join_words(words, ",")), "; for ", name_, " it takes ", form, ".");
  return words;
}

template <class T>
T Fields::to_number(const std::string& key, const std::string& word) {
  T value{};
  const char* end = word.data() + word.size();
  const std::from_chars_result result = std::from_chars(word.data(), end, value);
  require(result.ptr == end, "The key ", key, " is ", quote(word), ", which is not a ",
          std::is_integral_v<T> ? "whole number." : "number.");
  require(result.ec == std::errc{}, "The key ", key, " is ", quote(word), ", which is out of range.");
  const int least =
      key == "n" || key == "pad" || key == "output_pad" || key == "first" || key == "size" ? 0 : 1;
  require(!std::is_integral_v<T> || value >= least, "The key ", key, " is ", value, "; it must be at least ",
          least, ".");
  return value;
}

template int Fields::to_number(const std::string&, const std::string&);
template std::int64_t Fields::to_number(const std::string&, const std::string&);
template double Fields::to_number(const std::string&, const std::string&);

Size2 Fields::pair(const std::string& key, Size2 fallback) const {
  if (!has(key)) return fallback;
  const Words& words = list(key, {1, 2}, "one value, or height,width");
  return {to_number<int>(key, words.front()), to_number<int>(key, words.back())};
}

Padding Fields::padding() const {
  if (!has("pad")) return 0;
  const Words& words = list("pad", {1, 2, 4}, "one value, height,width or top,bottom,left,right");
  const auto side = [&](std::size_t i) { return to_number<int>("pad", words[i * words.size() / 4]); };
  return {side(0), side(1), side(2), side(3)};
}

bool Fields::flag(const std::string& key, bool fallback) const {
  return has(key) ? position(key, word(key), {"0", "1", "false", "true"}) % 2 == 1 : fallback;
}

Activation Fields::activation_named(const std::string& key, const std::string& word) {
  return static_cast<Activation>(
      position(key, word, Words(kActivationNames.begin(), kActivationNames.end())));
}

Activation Fields::activation() const {
  return has("act") ? activation_named("act", word("act")) : Activation::kNone;
}

BnOptions Fields::norm() const {
  return {.eps = number<double>("eps", BnOptions{}.eps),
          .momentum = number<double>("momentum", BnOptions{}.momentum)};
}

std::ptrdiff_t Fields::position(const std::string& key, const std::string& word, const Words& choices) {
  const auto found = std::ranges::find(choices, word);
  require(found != choices.end(), "The key ", key, " is ", quote(word), "; use one of ",
          join_words(choices, ", "), ".");
  return found - choices.begin();
}

Mode Fields::mode(const std::string& word) { return static_cast<Mode>(position("mode", word, mode_names())); }

std::string pair_text(Size2 size) { return size.h == size.w ? text(size.h) : text(size.h, ",", size.w); }

std::string padding_keys(const Geometry& window) {
  const Geometry& g = window;

  return " pad=" + (!g.pads_unequally()
                        ? pair_text({g.pad_top, g.pad_left})
                        : text(g.pad_top, ",", g.pad_bottom, ",", g.pad_left, ",", g.pad_right));
}

std::string window_keys(const Geometry& window) {
  const Geometry& g = window;
  return text(
      " r=", g.r, g.s == g.r ? "" : text(" s=", g.s), " stride=", pair_text({g.stride_h, g.stride_w}),
      padding_keys(g),
      g.dilation_h == 1 && g.dilation_w == 1 ? "" : " dilation=" + pair_text({g.dilation_h, g.dilation_w}),
      g.groups == 1 ? "" : text(" groups=", g.groups));
}

std::string activation_keys(const ActivationStage& stage) {
  const bool sloped = stage.function == Activation::kLeakyRelu && stage.leak != kDefaultSlope;
  return text(" act=", name(stage.function), sloped ? " slope=" + shortest(stage.leak) : "");
}

std::string norm_keys(const std::vector<Node>& norms) {
  if (norms.empty()) return "";
  Words modes;
  for (const Node& node : norms)
    modes.push_back(mode_names().at(static_cast<std::size_t>(node.norm_options()->mode)));
  if (modes == Words(modes.size(), modes.front())) modes.resize(1);
  const BnOptions& bn = *norms.front().norm_options();
  return text(modes == Words{"train"} ? "" : " mode=" + join_words(modes, ","),
              bn.eps == BnOptions{}.eps ? "" : " eps=" + shortest(bn.eps),
              bn.momentum == BnOptions{}.momentum ? "" : " momentum=" + shortest(bn.momentum));
}

std::string factor_key(const char* key, double value) {
  return value == 1 ? "" : text(" ", key, "=", shortest(value));
}

}  // namespace twinfuse::core
