// The words of spec text, and the keys that its layers and nodes have in common.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "network/network.hpp"

namespace twinfuse::core {

using Words = std::vector<std::string>;

std::string join_words(const Words& words, std::string_view separator);
std::string lower_case(std::string word);

// The words of each stretch between semicolons. '=' and ',' are words of their own.
std::vector<Words> split_spec(std::string_view text);

// One layer's or node's kind, and its key=value pairs. Only names keep their case.
class Fields {
 public:
  // `keys` are those that the kind takes, apart by spaces. `kinds` serve a hint at a missing semicolon.
  Fields(const Words& words, std::string_view keys, const Words& kinds);

  bool has(const std::string& key) const { return values_.contains(key); }
  // Empty if the key is not given.
  Words all(const std::string& key) const { return has(key) ? values_.at(key) : Words{}; }
  // `counts` are the lengths that the list may have, and `form` says so in words.
  const Words& list(const std::string& key, std::initializer_list<std::size_t> counts,
                    std::string_view form) const;
  const std::string& word(const std::string& key) const { return list(key, {1}, "one value").front(); }

  // Without a fallback the key is required.
  template <class T = std::int64_t>
  T number(const std::string& key, std::optional<std::type_identity_t<T>> fallback = {}) const {
    return fallback && !has(key) ? *fallback : to_number<T>(key, word(key));
  }

  Size2 pair(const std::string& key, Size2 fallback = 1) const;
  Size2 kernel() const { return {number<int>("r"), number<int>("s", number<int>("r"))}; }
  Padding padding() const;
  bool flag(const std::string& key, bool fallback) const;
  Activation activation() const;
  BnOptions norm() const;  // Without the mode.

  static std::ptrdiff_t position(const std::string& key, const std::string& word, const Words& choices);
  static Activation activation_named(const std::string& key, const std::string& word);
  static Mode mode(const std::string& word);

 private:
  // For int, std::int64_t and double.
  template <class T>
  static T to_number(const std::string& key, const std::string& word);

  std::string name_;
  std::map<std::string, Words> values_;
};

// The other way. Each key comes after a space, and most are left out if they have their default.
std::string pair_text(Size2 size);
std::string padding_keys(const Geometry& window);
std::string window_keys(const Geometry& window);
std::string activation_keys(const ActivationStage& stage);
std::string norm_keys(const std::vector<Node>& norms);
std::string factor_key(const char* key, double value);

}  // namespace twinfuse::core
