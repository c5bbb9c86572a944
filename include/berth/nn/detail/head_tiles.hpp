// Attention over a long sequence, a few KV heads at a time. Its workspace and padded copies are
// several times the size of q, and shrink with the heads of a call.
#pragma once

#include <berth/detail/backend/attention.hpp>
#include <berth/detail/backend/map.hpp>

namespace berth::detail {

template <int...>
class head_tiles final : public attention_kernel {
 public:
  using path_chooser = std::function<std::shared_ptr<attention_kernel>(const attention_arrays&)>;

  /// `choose` gives the kernel for a tile of `key_heads`, and is called only in `forward`.
  head_tiles(i64 key_heads, path_chooser choose)
      : key_heads_(key_heads), choose_(std::move(choose)) {}

  bool needs_result() const override {
    return std::ranges::any_of(paths_, [](const auto& path) { return path->needs_result(); });
  }

  void forward(const attention_arrays& data) override {
    each_tile(data, {&arrays::q, &arrays::k, &arrays::v}, {&arrays::out, &arrays::lse},
              [&](const arrays& tile) { paths_.emplace_back(choose_(tile))->forward(tile); });
  }

  void backward(const attention_arrays& data) override {
    auto path = paths_.begin();
    each_tile(data,
              {&arrays::q, &arrays::k, &arrays::v, &arrays::out, &arrays::d_out, &arrays::d_lse},
              {&arrays::dq, &arrays::dk, &arrays::dv},
              [&](const arrays& tile) { (*path++)->backward(tile); });
  }

 private:
  using arrays = attention_arrays;
  using members = std::initializer_list<arrays::member>;

  /// A tile's arrays are dense, because cuDNN sizes its workspace by their strides.
  template <class Run>
  void each_tile(const arrays& data, members inputs, members outputs, const Run& run) const {
    const i64 all = data.k.extents[1], group = data.q.extents[1] / all;
    for (i64 first = 0; first < all; first += key_heads_) {
      const auto part = [&](arrays::member which) {
        const i64 each = arrays::is_by_key(which) ? 1 : group;
        return sliced(data.*which, 1, first * each, smaller(key_heads_, all - first) * each);
      };
      arrays tile;
      for (const auto which : inputs) {
        if (data.*which) tile.*which = as_dense(part(which));
      }
      for (const auto which : outputs) {
        if (data.*which) tile.*which = allocate_like(part(which));
      }
      run(tile);
      for (const auto which : outputs) {
        if (data.*which) assign(part(which), tile.*which);
      }
    }
  }

  i64 key_heads_;
  path_chooser choose_;
  std::vector<std::shared_ptr<attention_kernel>> paths_;
};

}  // namespace berth::detail
