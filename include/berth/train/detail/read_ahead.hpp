// Reading a step's images while the step before it runs.
#pragma once

#include <berth/train/batches.hpp>

#include <deque>
#include <future>

namespace berth::detail {

inline bool has_images(const batch_rows& step) {
  return std::ranges::any_of(step.rows, [](const token_row& row) { return !row.images.empty(); });
}

/// A rank's micro-batches, whose images are in memory.
struct loaded_share {
  explicit loaded_share(std::vector<batch_rows> own) : parts(std::move(own)) {
    for (batch_rows& part : parts) {
      for (token_row& row : part.rows) {
        if (row.images.empty()) continue;
        std::vector<row_image>& loaded = images.emplace_back();
        for (const row_image& each : row.images)
          loaded.push_back({each.place, [pixels = each.load()] { return pixels; }});
        row.images = loaded;
      }
    }
  }
  loaded_share(const loaded_share&) = delete;
  loaded_share& operator=(const loaded_share&) = delete;

  std::vector<batch_rows> parts;
  std::deque<std::vector<row_image>> images;  ///< which the rows point to
};

/// Holds the images of at most one step that is yet to come.
class read_ahead {
 public:
  /// `share` gives this rank's micro-batches of a step.
  explicit read_ahead(std::function<std::vector<batch_rows>(const batch_rows&)> share)
      : share_(std::move(share)) {}

  void expect(const batch_rows& step) {
    if (!has_images(step)) return;
    expected_ = step;
    pending_ = std::async(std::launch::async,
                          [own = share_(step)] { return std::make_shared<loaded_share>(own); });
  }

  /// Waits for an expected step's images, and reads any other's. Throws what reading has thrown.
  std::shared_ptr<const loaded_share> take(const batch_rows& step) {
    const bool expected = pending_.valid() && step.indices == expected_.indices &&
                          step.dropout_seeds == expected_.dropout_seeds;
    return expected ? pending_.get() : std::make_shared<loaded_share>(share_(step));
  }

 private:
  std::function<std::vector<batch_rows>(const batch_rows&)> share_;
  batch_rows expected_;
  std::future<std::shared_ptr<loaded_share>> pending_;
};

}  // namespace berth::detail
