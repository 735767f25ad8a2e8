#include "encoders.hpp"

#include <png.h>

#include <cstdio>
#include <cstdlib>

// This needs <cstdio> before it.
#include <jpeglib.h>

namespace train {
namespace {

// Both libraries take rows that are not const, and leave them as they are.
std::vector<std::uint8_t*> rows_of(const Images& image) {
  std::vector<std::uint8_t*> rows(image.shape.height);
  for (std::size_t y = 0; y < rows.size(); ++y) {
    rows[y] = const_cast<std::uint8_t*>(&image.pixels[y * image.shape.width * image.shape.channels]);
  }
  return rows;
}

std::vector<jpeg_scan_info> scan_per_coefficient(int components) {
  std::vector<jpeg_scan_info> scans;
  for (int k = 0; k < DCTSIZE2; ++k) {
    for (int c = 0; c < components; ++c) {
      scans.push_back({.comps_in_scan = 1, .component_index = {c}, .Ss = k, .Se = k});
    }
  }
  return scans;
}

}  // namespace

std::string encode_png(const Images& image, const PngOptions& options) {
  std::string bytes;
  png_structp png = png_create_write_struct(PNG_LIBPNG_VER_STRING, nullptr, nullptr, nullptr);
  png_infop info = png_create_info_struct(png);
  const auto append = [](png_structp from, png_bytep data, std::size_t size) {
    static_cast<std::string*>(png_get_io_ptr(from))->append(data, data + size);
  };
  png_set_write_fn(png, &bytes, append, [](png_structp) {});
  png_set_IHDR(png, info, image.shape.width, image.shape.height, options.depth,
               static_cast<int>(options.type), options.interlaced ? PNG_INTERLACE_ADAM7 : PNG_INTERLACE_NONE,
               0, 0);
  if (!options.palette.empty()) {
    png_set_PLTE(png, info, reinterpret_cast<png_const_colorp>(options.palette.data()),
                 static_cast<int>(options.palette.size() / 3));
  }
  if (!options.palette_alpha.empty()) {
    png_set_tRNS(png, info, options.palette_alpha.data(), static_cast<int>(options.palette_alpha.size()),
                 nullptr);
  }
  if (options.transparent_grey >= 0) {
    const png_color_16 colour{.gray = static_cast<png_uint_16>(options.transparent_grey)};
    png_set_tRNS(png, info, nullptr, 0, &colour);
  }
  std::vector<png_byte> exif(options.exif.begin(), options.exif.end());
  if (!exif.empty()) png_set_eXIf_1(png, info, exif.size(), exif.data());
  png_write_info(png, info);
  png_set_packing(png);
  png_write_image(png, rows_of(image).data());
  png_write_end(png, nullptr);
  png_destroy_write_struct(&png, &info);
  return bytes;
}

std::string encode_jpeg(const Images& image, const JpegOptions& options) {
  jpeg_compress_struct info{};
  jpeg_error_mgr errors{};
  info.err = jpeg_std_error(&errors);
  jpeg_create_compress(&info);
  unsigned char* buffer = nullptr;
  unsigned long size = 0;
  jpeg_mem_dest(&info, &buffer, &size);
  const int channels = image.shape.channels;
  info.image_width = image.shape.width;
  info.image_height = image.shape.height;
  info.input_components = channels;
  info.in_color_space = channels == 1 ? JCS_GRAYSCALE : channels == 3 ? JCS_RGB : JCS_CMYK;
  jpeg_set_defaults(&info);
  jpeg_set_quality(&info, 100, TRUE);
  if (options.ycck) jpeg_set_colorspace(&info, JCS_YCCK);
  if (!options.adobe_marker) info.write_Adobe_marker = FALSE;
  info.comp_info[0].h_samp_factor = info.comp_info[0].v_samp_factor = options.chroma_step;
  if (channels == 4) info.comp_info[3].h_samp_factor = info.comp_info[3].v_samp_factor = options.chroma_step;
  if (options.progressive) jpeg_simple_progression(&info);
  const std::vector<jpeg_scan_info> scans = scan_per_coefficient(channels);
  if (options.scan_per_coefficient) {
    info.scan_info = scans.data();
    info.num_scans = static_cast<int>(scans.size());
  }
  jpeg_start_compress(&info, TRUE);
  if (!options.exif.empty()) {
    const std::string marker = std::string("Exif\0\0", 6) + options.exif;
    jpeg_write_marker(&info, JPEG_APP0 + 1, reinterpret_cast<const JOCTET*>(marker.data()), marker.size());
  }
  jpeg_write_scanlines(&info, rows_of(image).data(), info.image_height);
  jpeg_finish_compress(&info);
  jpeg_destroy_compress(&info);
  std::string bytes(buffer, buffer + size);
  std::free(buffer);
  return bytes;
}

}  // namespace train
