// Image files with one subfolder a class.
#pragma once

#include "train_demo/data/dataset.hpp"

namespace train {

Dataset open_image_folder(const DataOptions& options);

}  // namespace train
