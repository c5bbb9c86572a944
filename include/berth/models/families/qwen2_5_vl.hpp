// Qwen2.5-VL: Qwen2 with M-RoPE, behind a vision tower.
#pragma once

#include <berth/models/families/llama.hpp>
#include <berth/nn/recompute.hpp>
#include <berth/nn/rope.hpp>
#include <berth/ops/arithmetic.hpp>
#include <berth/ops/functions.hpp>
#include <berth/ops/index.hpp>

#include <algorithm>
#include <cmath>

namespace berth {

struct qwen2_5_vl {
  static constexpr std::array model_types{"qwen2_5_vl"};

  /// A token is `merge` by `merge` patches, and a patch is `patch` by `patch` pixels.
  struct tower_config {
    std::int64_t blocks = 0, hidden = 0, intermediate = 0, heads = 0;
    std::int64_t patch = 0, merge = 0;
    std::int64_t frames = 0;                 ///< a patch is repeated so often
    std::int64_t window = 0;                 ///< its side, in tokens
    std::vector<std::int64_t> unwindowed{};  ///< the blocks that see a whole image
    double theta = 0;
  };

  struct config : llama_family::config {
    tower_config vision{};
  };

  static config read_config(const config_reader& file) {
    const config_reader text = file.has("text_config") ? file.section("text_config") : file;
    config c{{text.common({.vocabulary = 152064,
                           .hidden = 8192,
                           .intermediate = 29568,
                           .blocks = 80,
                           .heads = 64,
                           .key_value_heads = 8,
                           .norm_epsilon = 1e-5F})}};
    llama_family::require_silu(text);
    c.tied = c.tied || file.flag("tie_word_embeddings");
    c.qkv_bias = true;
    c.rope = text.rope(c.head_size, {.default_theta = 1e6, .default_sections = {16, 24, 24}});
    if (text.flag("use_sliding_window")) {
      const std::int64_t first = text.count("max_window_layers", 80, 0);
      c.windows = text.windows(c.blocks, 4096, [first](int block) { return block >= first; });
    }
    c.vision = read_tower_config(file.section("vision_config"), c.hidden);
    c.images = file.images({.token = file.count("image_token_id", 151655, 0),
                            .video_token = file.count("video_token_id", 151656, 0),
                            .side = c.vision.patch * c.vision.merge,
                            .mean = {0.48145466F, 0.4578275F, 0.40821073F},
                            .deviation = {0.26862954F, 0.26130258F, 0.27577711F},
                            .patches = c.vision.merge * c.vision.merge});
    return c;
  }

  template <class T, class D>
  static transformer_block<T, D> make_block(const config& c, layer_loader<T, D>& load, int index) {
    return llama_family::make_block(c, load, index);
  }

  template <class T, class D>
  struct tower {
    tower_config sizes;
    tensor<T, D> kernel;           ///< embeds a patch
    tensor<float, D> frequencies;  ///< those of a patch's row, and then the same for its column
    std::vector<transformer_block<T, D>> blocks{};
    rms_norm<T, D> norm{};
    linear<T, D> mix{}, project{};  ///< the merger

    tensor<T, D> operator()(const tensor<T, D>& pixels, const image_context<D>& given) const {
      const window_order order(sizes, given.images);
      const auto by_window = from_vector<std::int32_t, D>(order.tokens);
      const std::int64_t patches = sizes.merge * sizes.merge, quarter = frequencies.shape()[0] / 2;
      const auto positions = reshape(from_vector<std::int32_t, D>(order.positions), {-1, 2});
      sequence_context<D> context{
          rotary_table(transpose(positions), frequencies, {quarter, quarter}), {}, {}};
      tensor<std::int64_t, D> keys;
      if (given.dropout_keys.has_value()) {
        keys = index_select(given.dropout_keys, 0, by_window);
        context.dropout_keys = reshape(unsqueeze(keys, 1) + arange<std::int64_t, D>(patches), {-1});
      }

      const linear<T, D> embed{reshape(kernel, {sizes.hidden, -1}), {}, {}};
      tensor<T, D> x = embed(patches_of(index_select(pixels, 0, by_window)));
      for (std::size_t i = 0; i < blocks.size(); ++i) {
        const bool whole = std::ranges::count(sizes.unwindowed, static_cast<std::int64_t>(i)) > 0;
        context.lengths = whole ? order.image_lengths : order.window_lengths;
        const auto run = [block = blocks[i], context](const tensor<T, D>& input) {
          return block(input, context);
        };
        x = given.recompute ? recompute(run, x) : run(x);
      }
      x = project(gelu(mix(reshape(norm(x), {-1, patches * sizes.hidden}), keys)), keys);
      return index_select(x, 0, from_vector<std::int32_t, D>(order.ranks));
    }

    /// A row for each patch, whose values run by channel, frame, y and x.
    tensor<T, D> patches_of(const tensor<T, D>& pixels) const {
      const std::int64_t m = sizes.merge, p = sizes.patch;
      const auto planes = reshape(permute(reshape(pixels, {-1, m, p, m, p, 3}), {0, 1, 3, 5, 2, 4}),
                                  {-1, 1, p * p});
      return reshape(expand(planes, {planes.shape()[0], sizes.frames, p * p}),
                     {-1, 3 * sizes.frames * p * p});
    }
  };

  template <class T, class D>
  static tower<T, D> make_tower(const config& c, layer_loader<T, D>& load) {
    const tower_config& v = c.vision;
    const auto norm = [&](const std::string& name) {
      return rms_norm<T, D>{load.norm(name, v.hidden).weight, 1e-6F};
    };
    const auto biased = [&](const std::string& name, std::int64_t inputs, std::int64_t outputs) {
      return load.linear(name, inputs, outputs, {.bias = true});
    };
    const shape kernel{v.hidden, 3, v.frames, v.patch, v.patch};
    tower<T, D> made{v, load.values("patch_embed.proj.weight", kernel, std::nullopt),
                     from_vector<float, D>(frequencies_of(v))};
    for (std::int64_t i = 0; i < v.blocks; ++i) {
      const std::string own = "blocks." + std::to_string(i) + ".";
      made.blocks.push_back({{.norm = norm(own + "norm1"),
                              .inputs = {biased(own + "attn.qkv", v.hidden, 3 * v.hidden)},
                              .output = biased(own + "attn.proj", v.hidden, v.hidden),
                              .causal = false},
                             {.norm = norm(own + "norm2"),
                              .inputs = load.linears({{own + "mlp.gate_proj", v.intermediate},
                                                      {own + "mlp.up_proj", v.intermediate}},
                                                     v.hidden, {.bias = true, .pad_outputs = true}),
                              .output = load.linear(own + "mlp.down_proj", v.intermediate, v.hidden,
                                                    {.bias = true, .pad_inputs = true})}});
    }
    const std::int64_t merged = v.merge * v.merge * v.hidden;
    made.norm = norm("merger.ln_q");
    made.mix = biased("merger.mlp.0", merged, merged);
    made.project = biased("merger.mlp.2", merged, c.hidden);
    return made;
  }

 private:
  static tower_config read_tower_config(const config_reader& file, std::int64_t outputs) {
    const auto count = [&](const char* key, std::int64_t otherwise, std::int64_t most) {
      file.check(file.count(key, otherwise) <= most, key, "; the limit is " + std::to_string(most));
      return file.count(key, otherwise);
    };
    const config_reader rope = file.section("rope_parameters");
    tower_config v{.blocks = count("depth", 32, 4096),
                   .hidden = count("hidden_size", 3584, 1 << 16),
                   .intermediate = file.count("intermediate_size", 3420),
                   .heads = file.count("num_heads", 16),
                   .patch = count("patch_size", 14, 256),
                   .merge = count("spatial_merge_size", 2, 16),
                   .frames = count("temporal_patch_size", 2, 16),
                   .unwindowed = file.counts("fullatt_block_indexes"),
                   .theta = rope.positive("rope_theta", 10000)};
    if (!file.has("fullatt_block_indexes")) v.unwindowed = {7, 15, 23, 31};
    v.window = file.count("window_size", 112) / (v.patch * v.merge);
    file.check(v.window > 0, "window_size", ", which is less than a token");
    file.check(v.hidden % (4 * v.heads) == 0, "num_heads",
               ", but the size of the tower's heads must be a multiple of 4");
    file.check(file.count("out_hidden_size", 3584) == outputs, "out_hidden_size",
               ", unlike the decoder's hidden_size");
    for (const char* key : {"in_chans", "in_channels"})
      file.refuse_if(file.count(key, 3) != 3, key);
    const std::string kind = rope.text("rope_type", "axial");
    file.refuse_if(kind != "axial" && kind != "default", "rope_parameters");
    llama_family::require_silu(file);
    return v;
  }

  static std::vector<float> frequencies_of(const tower_config& v) {
    const std::int64_t quarter = v.hidden / v.heads / 4;
    std::vector<float> all;
    all.reserve(static_cast<std::size_t>(2 * quarter));
    for (std::int64_t i = 0; i < 2 * quarter; ++i) {
      const double share = static_cast<double>(i % quarter) / static_cast<double>(quarter);
      all.push_back(static_cast<float>(std::pow(v.theta, -share)));
    }
    return all;
  }

  /// The tower takes the tokens window by window, so that each window is a sequence for varlen
  /// attention.
  struct window_order {
    std::vector<std::int32_t> tokens;     ///< in that order
    std::vector<std::int32_t> ranks;      ///< of each token in that order
    std::vector<std::int32_t> positions;  ///< the row and the column of each patch in its image
    std::vector<std::int64_t> window_lengths, image_lengths;  ///< in patches

    window_order(const tower_config& v, const std::vector<image_place>& images)
        : ranks(static_cast<std::size_t>(images.back().end())) {
      for (const image_place& own : images) {
        image_lengths.push_back(own.tokens() * v.merge * v.merge);
        for (std::int64_t top = 0; top < own.rows; top += v.window) {
          for (std::int64_t left = 0; left < own.columns; left += v.window) {
            const std::int64_t width = std::min(v.window, own.columns - left);
            const std::int64_t count = std::min(v.window, own.rows - top) * width;
            window_lengths.push_back(count * v.merge * v.merge);
            for (std::int64_t i = 0; i < count; ++i)
              add(own, top + i / width, left + i % width, v.merge);
          }
        }
      }
    }

    void add(const image_place& own, std::int64_t row, std::int64_t column, std::int64_t merge) {
      const std::int64_t token = own.first_token + row * own.columns + column;
      ranks[static_cast<std::size_t>(token)] = static_cast<std::int32_t>(tokens.size());
      tokens.push_back(static_cast<std::int32_t>(token));
      for (std::int64_t patch = 0; patch < merge * merge; ++patch) {
        positions.push_back(static_cast<std::int32_t>(row * merge + patch / merge));
        positions.push_back(static_cast<std::int32_t>(column * merge + patch % merge));
      }
    }
  };
};

}  // namespace berth
