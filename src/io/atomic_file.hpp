#pragma once

#include <cstddef>
#include <filesystem>
#include <span>

namespace twinfuse::io {

// Writes the pieces beside `path`, then renames them onto it, so that a reader finds the old file or the new
// one. On return the new one is on the disk. A symbolic link is followed, and an old file's permissions are
// kept. What a killed writer left in the folder is removed first. Throws ErrorCode::kIo.
void write_atomically(const std::filesystem::path& path, std::span<const std::span<const std::byte>> pieces);

}  // namespace twinfuse::io
