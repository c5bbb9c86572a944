// The functions behind nn/, with element types and devices erased. Each is defined in the impl/
// file of the public header that is named above it.
#pragma once

#include <berth/tensor/tensor.hpp>

#include <vector>

namespace berth {

struct attention_options;
struct sampling_options;

namespace detail {

struct region;

struct linear_data;

// attention.hpp

variable attend(const variable& q, const variable& k, const variable& v,
                const attention_options& options);

variable attend_causally(const variable& q, const variable& k, const variable& v,
                         const std::vector<i64>& lengths);

// dropout.hpp

struct dropout_mask {
  float probability = 0;
  u64 seed = 0;
  array keys{};          ///< one a row; optional
  i64 first_column = 0;  ///< in the whole tensor, for a shard

  array operator()(const array& given) const;
};

void check_probability(float probability);

/// `keys` has one element for each row of an array of shape `x`, or is absent.
void check_keys(const array& keys, const shape& x);

variable dropout_variable(const variable& x, const dropout_mask& mask);

// embedding.hpp

/// With a `part`, the table is those rows of a larger one, and the other ids give zeros.
variable embed_variable(const variable& table, const array& given, i64 padding_id,
                        const region* part = nullptr);

// layer_norm.hpp

variable layer_norm_variable(const variable& input, const variable& weight, const variable& bias,
                             float epsilon);

// linear.hpp

/// x W' + bias + the adapter's term, as one node, so that every product adds into the same output.
/// x is `input`, or swiglu(input, *up).
variable linear_variable(const variable& input, const linear_data& data, const array& keys,
                         const variable* up);

// rope.hpp

array rotary_array(const array& given, const array& frequencies);

array sectioned_rotary_array(const array& positions, const array& frequencies,
                             const std::vector<i64>& sections);

variable rope_variable(const variable& x, const array& given, std::optional<i64> rotary_size);

// sample.hpp

struct sampled_arrays {
  array tokens, log_probs;
};

void check_sampling(const sampling_options& options);

sampled_arrays sample_rows(const array& logits, const array& keys, const sampling_options& options);

/// All are dense. There may be a multiple of as many keys as rows of logits: adjacent ones then
/// share a row. Each `step` gives other draws.
void sample_into(const sampled_arrays& out, const array& logits, const array& keys, i64 step,
                 float softcap, const sampling_options& options);

}  // namespace detail
}  // namespace berth
