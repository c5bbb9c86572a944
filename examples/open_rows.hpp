// Opens a data file for a model, with its images if the model takes any.
#pragma once

#include <berth/io/dataset.hpp>
#include <berth/models/model_weights.hpp>
#ifdef BERTH_WITH_PNG
#include <berth/io/png.hpp>
#endif

#include <nlohmann/json.hpp>

namespace examples {

inline berth::token_dataset open_rows(const std::string& path, const berth::model_weights& weights,
                                      berth::dataset_options options) {
  options.images = weights.config().images;
#ifdef BERTH_WITH_PNG
  options.image_files = &berth::png_files;
#endif
  berth::token_dataset rows(path, options);
  for (std::size_t i = 0; i < rows.size() && !options.images; ++i) {
    if (!rows.extras(i)["images"].empty())
      throw berth::file_error(rows.origin(i) + ": the row has images, but the model takes none");
  }
  return rows;
}

}  // namespace examples
