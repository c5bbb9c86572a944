// gather, index_select, index_add and one_hot, against plain loops.
#include "ops/reference.hpp"

using namespace berth;
using namespace testing;
using namespace testing::operations;
using std::int64_t;

namespace {

/// Whole numbers from 0 to `bound` - 1. Sums of them are exact in any order.
template <class T, class D>
tensor<T, D> numbers_below(int64_t bound, const shape& extents, std::uint64_t seed) {
  const auto x = random_uniform<float, D>(extents, seed, 0, static_cast<float>(bound));
  return cast<T>(minimum(cast<int64_t>(x), bound - 1));
}

/// For each element of `index`, the place in an array of shape `x` that `gather` reads.
std::vector<std::size_t> places_of(const plain& index, const shape& x, int axis) {
  const shape strides = detail::dense_strides(x);
  std::vector<std::size_t> places;
  for (const double value : index.values) {
    auto rest = static_cast<int64_t>(places.size());
    int64_t place = 0;
    for (int i = x.rank() - 1; i >= 0; rest /= index.extents[i--])
      place += strides[i] * (i == axis ? static_cast<int64_t>(value) : rest % index.extents[i]);
    places.push_back(static_cast<std::size_t>(place));
  }
  return places;
}

numbers read_at(const numbers& x, const std::vector<std::size_t>& places) {
  numbers out;
  for (const std::size_t place : places) out.push_back(x[place]);
  return out;
}

numbers added_at(numbers x, const std::vector<std::size_t>& places, const numbers& terms) {
  for (std::size_t i = 0; i < places.size(); ++i) x[places[i]] += terms[i];
  return x;
}

}  // namespace

// 45 indices are more than a GPU's thread walks alone, and a CPU sorts them for rows of 70.

DEVICE_TEST("gather reads along each axis, and its gradient adds where indices repeat") {
  const auto check_type = []<class T>(T) {
    const auto x = trainable(numbers_below<T, D>(9, {3, 4, 70}, 1));
    for (int axis = 0; axis < 3; ++axis) {
      for (const int64_t count : {2, 45}) {
        shape extents{3, 2, 5};
        extents[axis] = count;
        const auto index = numbers_below<std::int32_t, D>(x.shape()[axis], extents, 2);
        const auto places = places_of({extents, values_of(index)}, x.shape(), axis);
        const auto upstream = numbers_below<T, D>(5, extents, 3);
        for (const layout how : layouts) {
          INFO(to_string(extents), " along ", axis, " layout ", static_cast<int>(how));
          const auto y = gather(laid_out(x, how), axis - 3, laid_out(index, how));
          CHECK(y.shape() == extents);
          CHECK(values_of(y) == read_at(values_of(x), places));
          backward(y, laid_out(upstream, how));
          CHECK(values_of(x.grad()) == added_at(numbers(840), places, values_of(upstream)));
          x.zero_grad();
        }
      }
    }
  };
  check_type(float{});
  check_type(bf16{});
}

DEVICE_TEST("index_select and index_add are each other's gradient along each axis") {
  const auto check_type = []<class T>(T) {
    const auto x = trainable(numbers_below<T, D>(9, {2, 3, 70}, 1));
    const numbers values = values_of(x);
    for (int axis = 0; axis < 3; ++axis) {
      for (const int64_t count : {2, 45}) {
        shape extents = x.shape();
        shape along{1, 1, 1};
        extents[axis] = along[axis] = count;
        const auto index = numbers_below<int64_t, D>(x.shape()[axis], {count}, 2);
        const auto places = places_of({extents, values_of(expand(reshape(index, along), extents))},
                                      x.shape(), axis);
        const auto source = trainable(numbers_below<T, D>(5, extents, 3));
        for (const layout how : {layout::dense, layout::transposed, layout::misaligned}) {
          INFO(to_string(extents), " along ", axis, " layout ", static_cast<int>(how));
          const auto added = index_add(laid_out(x, how), axis, index, laid_out(source, how));
          CHECK((values_of(added) == added_at(values, places, values_of(source))));
          backward(added, detach(x));
          CHECK((values_of(source.grad()) == read_at(values, places)));

          // This adds to the gradient that x has by now, which equals x.
          const auto chosen = index_select(laid_out(x, how), axis, laid_out(index, how));
          CHECK((values_of(chosen) == read_at(values, places)));
          backward(chosen, laid_out(detach(source), how));
          CHECK((values_of(x.grad()) == values_of(added)));
          x.zero_grad();
          source.zero_grad();
        }
      }
    }
  };
  check_type(float{});
  check_type(bf16{});
}

DEVICE_TEST("index_add adds in the order of its indices, rounds once, and counts exactly") {
  for (const int64_t columns : {1, 300}) {
    const auto terms = random_normal<float, D>({600, columns}, 1);
    const auto index = zeros<int64_t, D>({600});
    std::vector<float> want(static_cast<std::size_t>(columns));
    for (std::size_t i = 0; const float term : to_vector(terms)) want[i++ % want.size()] += term;
    CHECK(to_vector(index_add(zeros<float, D>({1, columns}), 0, index, terms)) == want);
    CHECK(values_of(index_add(zeros<bf16, D>({1, columns}), 0, index,
                              ones<bf16, D>({600, columns})))[0] == 600);
    constexpr int64_t large = int64_t{1} << 60;
    const auto counts = index_add(full<int64_t, D>({1, columns}, large), 0, index,
                                  ones<int64_t, D>({600, columns}));
    CHECK(to_vector(index_select(counts, 0, index))[0] == large + 600);
  }
}

DEVICE_TEST("index_select copies rows that are longer than a pack") {
  const auto x = random_normal<f16, D>({2, 1100}, 1);
  const auto rows = split(x, 0, 2);
  CHECK((values_of(index_select(x, 0, from_vector<int64_t, D>({1, 0}))) ==
         values_of(concatenate(rows[1], rows[0]))));
}

DEVICE_TEST("one_hot marks each index in a new last axis") {
  const auto index = transpose(from_vector<std::int32_t, D>({0, 2, 1, 1}, {2, 2}));
  CHECK(to_vector(one_hot(index, 3)) == std::vector<int64_t>{1, 0, 0, 0, 1, 0, 0, 0, 1, 0, 1, 0});
  const auto many = numbers_below<int64_t, D>(70, {90, 1}, 1);
  CHECK(values_of(one_hot<bf16>(many, 70)) == values_of(many == arange<int64_t, D>(70)));
  CHECK(one_hot<bool>(zeros<int64_t, D>({0}), 4).shape() == shape{0, 4});
  check_usage_error([&] { one_hot(index, 0); }, {"one_hot", "0 classes"});
}

DEVICE_TEST("an index outside its axis throws at the next synchronization, and touches no memory") {
  const auto x = ones<float, D>({3});
  const auto reported = [](const std::function<tensor<float, D>()>& work) {
    const tensor<float, D> y = work();
    return message_of([&] { to_vector(y); });
  };
  const auto index = from_vector<int64_t, D>({0, 3, -1});
  check_mentions(reported([&] { return gather(x, 0, index); }),
                 {"gather", "index 3 at position 1", "below 3"});
  check_mentions(reported([&] { return index_select(x, 0, index - 1); }),
                 {"index_select", "index -1 at position 0"});
  check_mentions(reported([&] { return index_add(x, 0, index * 1000000000, x); }),
                 {"index_add", "index 3000000000"});
  check_mentions(reported([&] { return one_hot<float>(index, 3); }), {"one_hot", "index 3"});
  check_mentions(reported([&] { return gather(x, 0, pad(index, 0, 17000, 9000)); }),
                 {"gather", "index 3 at position 17001"});
  check_mentions(reported([&] { return gather(ones<float, D>({0}), 0, index); }), {"below 0"});
  CHECK(to_scalar(sum(gather(x, 0, zeros<int64_t, D>({17000})))) == 17000);
}

DEVICE_TEST("indexing takes no indices, and refuses shapes that do not fit") {
  const auto x = trainable(ones<float, D>({2, 3}));
  const auto none = zeros<int64_t, D>({0});
  backward(sum(index_select(x, 1, none)) + sum(gather(x, 0, reshape(none, {0, 3}))) +
           sum(index_add(x, 0, none, ones<float, D>({0, 3}))));
  CHECK(values_of(x.grad()) == numbers(6, 1.0));

  const auto list = zeros<int64_t, D>({4});
  check_usage_error([&] { gather(x, 0, list); }, {"gather", "[4]", "index_select"});
  check_usage_error([&] { gather(x, 0, reshape(list, {1, 4})); }, {"gather", "[1, 4]", "[2, 3]"});
  check_usage_error([&] { index_select(x, 0, reshape(list, {2, 2})); }, {"index_select", "[2, 2]"});
  check_usage_error([&] { index_add(x, 1, list, x); }, {"index_add", "[2, 3]", "[2, 4]"});
}
