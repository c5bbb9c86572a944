// Erases a family's types. Its parts are compiled once for each element type, for the erased device
// only, so a family's compile time does not multiply by the devices that a program supports.
#pragma once

#include <berth/models/layer_loader.hpp>

#include <boost/hana/for_each.hpp>
#include <boost/hana/length.hpp>

namespace berth {

template <class... Families>
struct one_of;

namespace detail {

template <class T>
using erased_loader = layer_loader<T, erased_device>;

template <class F>
concept HasTower =
    requires(typename F::config c, erased_loader<float> load) { F::make_tower(c, load); };
template <class F>
concept HasEmbedding =
    requires(typename F::config c, erased_loader<float> load) { F::make_embedding(c, load); };
template <class F>
concept HasFinalNorm =
    requires(typename F::config c, erased_loader<float> load) { F::make_final_norm(c, load); };
template <class F>
concept HasContext =
    requires(typename F::config c, any_tokens batch) { F::make_context(c, batch); };

/// Converts what passes between a family's blocks to and from `activations`. By default it is a
/// tensor.
template <class Family, class T>
struct activations_of {
  using type = tensor<T, erased_device>;
  static constexpr std::size_t tensors = 1;

  static type typed(const activations& x) { return access::make<T, erased_device>(x[0]); }
  static activations erased(type x) { return {access::take(std::move(x))}; }
};

template <class Family, class T>
  requires requires { typename Family::template activations<T, erased_device>; }
struct activations_of<Family, T> {
  using type = typename Family::template activations<T, erased_device>;
  static constexpr std::size_t tensors =
      decltype(boost::hana::length(boost::hana::accessors<type>()))::value;
  static_assert(sizeof(type) == tensors * sizeof(tensor<T, erased_device>),
                "a family's activations are only tensors, all in BOOST_HANA_DEFINE_STRUCT");

  static type typed(const activations& x) {
    type all{};
    std::size_t next = 0;
    each_member(all, [&]<class U>(tensor<U, erased_device>& member) {
      member = access::make<U, erased_device>(x[next++]);
    });
    return all;
  }

  static activations erased(type x) {
    activations all;
    each_member(x, [&](auto& member) { all.push_back(std::move(access::raw(member))); });
    require(all[0].value && all[0].value.type == dtype_of<T>,
            "decoder: the first member of a family's activations must hold the hidden states");
    return all;
  }

  template <class Visit>
  static void each_member(type& x, const Visit& visit) {
    boost::hana::for_each(boost::hana::accessors<type>(),
                          [&](const auto& member) { visit(boost::hana::second(member)(x)); });
  }
};

/// Active while a family's typed code runs. Its `recording_scope` keeps `+=` from writing a
/// parameter.
struct part_scope {
  explicit part_scope(const variable& input) : place(input.value.place()) {}

  erased_device_scope place;
  recording_scope forward{recording()};
};

template <class Family>
class typed_family final : public configured_family {
 public:
  explicit typed_family(typename Family::config own) : config_(std::move(own)) {
    if (HasTower<Family>) config_.names.multimodal = true;
  }

  static std::shared_ptr<const configured_family> configure(const config_reader& reader) {
    return std::make_shared<typed_family>(Family::read_config(reader));
  }

  const decoder_config& config() const override { return config_; }

  family_hooks hooks() const override {
    return {HasEmbedding<Family>, HasFinalNorm<Family>, HasContext<Family>,
            activations_of<Family, float>::tensors};
  }

  embedding_function make_embedding([[maybe_unused]] layer_source& source) const override {
    if constexpr (HasEmbedding<Family>) {
      return with_loader<embedding_function>(source, "", [&]<class T>(erased_loader<T>& load) {
        return [part = Family::make_embedding(config_, load)](const variable& x,
                                                              const any_tokens& batch) {
          const part_scope scope(x);
          return activations_of<Family, T>::erased(part(access::make<T, erased_device>(x), batch));
        };
      });
    } else {
      return default_embedding(hooks().tensors);
    }
  }

  block_function make_block(layer_source& source, i64 index) const override {
    const std::string prefix = text(config_.names.blocks, ".", index, ".");
    return with_loader<block_function>(source, prefix, [&]<class T>(erased_loader<T>& load) {
      return [part = Family::make_block(config_, load, static_cast<int>(index))](
                 const activations& x, const block_context& context) {
        using passed = activations_of<Family, T>;
        const part_scope scope(x[0]);
        return passed::erased(call_block(part, passed::typed(x), context, context.own.get()));
      };
    });
  }

  norm_function make_final_norm(layer_source& source) const override {
    if constexpr (HasFinalNorm<Family>) {
      return with_loader<norm_function>(source, "", [&]<class T>(erased_loader<T>& load) {
        return erase_part<T>(Family::make_final_norm(config_, load));
      });
    } else {
      return default_final_norm(source, config_);
    }
  }

  tower_function make_tower([[maybe_unused]] layer_source& source) const override {
    if constexpr (HasTower<Family>) {
      return with_loader<tower_function>(source, tower_prefix,
                                         [&]<class T>(erased_loader<T>& load) {
                                           return erase_part<T>(Family::make_tower(config_, load));
                                         });
    } else {
      return {};
    }
  }

  std::shared_ptr<const void> make_context(
      [[maybe_unused]] const any_tokens& batch) const override {
    if constexpr (HasContext<Family>) {
      using own = decltype(Family::make_context(config_, batch));
      return std::make_shared<const own>(Family::make_context(config_, batch));
    } else {
      return nullptr;
    }
  }

 private:
  template <class Block, class Input>
  static Input call_block(const Block& block, Input&& x,
                          const sequence_context<erased_device>& context,
                          [[maybe_unused]] const void* own) {
    if constexpr (HasContext<Family>) {
      using type = decltype(Family::make_context(std::declval<const typename Family::config&>(),
                                                 any_tokens{}));
      return block(std::forward<Input>(x), context, *static_cast<const type*>(own));
    } else {
      return block(std::forward<Input>(x), context);
    }
  }

  /// For a part from one tensor to another.
  template <class T, class Part>
  static auto erase_part(Part made) {
    return [part = std::move(made)](const variable& x, const auto&... context) {
      const part_scope scope(x);
      return access::take<T, erased_device>(part(access::make<T, erased_device>(x), context...));
    };
  }

  /// Returns `make(loader)` for a loader of the source's element type.
  template <class Erased, class Make>
  static Erased with_loader(layer_source& source, const std::string& prefix, const Make& make) {
    const erased_device_scope scope(source.place());
    const auto in = [&]<class T>(T) -> Erased {
      auto load = access::typed<erased_loader<T>>(&source, prefix);
      return make(load);
    };
    if (source.type() == dtype::bf16) return in(bf16{});
    return source.type() == dtype::f16 ? in(f16{}) : in(float{});
  }

  typename Family::config config_;
};

template <class Family>
void add_families(family_list& list, std::type_identity<Family> /*family*/) {
  for (const char* type : Family::model_types)
    list.push_back({type, &typed_family<Family>::configure, HasTower<Family>});
}

template <class... Families>
void add_families(family_list& list, std::type_identity<one_of<Families...>> /*families*/) {
  (add_families(list, std::type_identity<Families>{}), ...);
}

template <class Family>
family_list entries_of() {
  family_list list;
  add_families(list, std::type_identity<Family>{});
  return list;
}

}  // namespace detail
}  // namespace berth
