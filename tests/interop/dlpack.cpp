// DLPack in and out. tests/reference/test_dlpack.py also compiles this with DLPack 1.x's header.
#include <berth/interop/dlpack.hpp>
#include <berth/ops/arithmetic.hpp>
#include <berth/ops/layout.hpp>
#include <berth/ops/transfer.hpp>
#include <berth/tensor/host.hpp>

#include <support/test.hpp>
#include <thread>

using namespace berth;
using testing::check_mentions;
using testing::message_of;

namespace {

/// Another library's 2 x 3 tensor. Its deleter spoils the elements.
template <class Managed = DLManagedTensor>
struct producer {
  producer() {
    managed.dl_tensor = {values.data(), {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, extents, nullptr, 0};
    managed.manager_ctx = this;
    managed.deleter = [](Managed* done) {
      auto& self = *static_cast<producer*>(done->manager_ctx);
      self.values.fill(-1);
      ++self.deletions;
    };
  }

  std::array<float, 8> values{0, 1, 2, 3, 4, 5, 6, 7};
  std::int64_t extents[2]{2, 3};
  Managed managed{};  // NOLINT(bugprone-invalid-enum-default-initialization)
  int deletions = 0;
};

}  // namespace

TEST_CASE("from_dlpack honours strides and the byte offset, and deletes after the last use") {
  producer other;
  std::int64_t strides[]{1, 2};
  other.managed.dl_tensor.strides = strides;
  other.managed.dl_tensor.byte_offset = 8;
  auto x = from_dlpack<float, cpu<0>>(&other.managed);
  CHECK(x.data() == &other.values[2]);
  CHECK(to_vector(x) == std::vector<float>{2, 4, 6, 3, 5, 7});
  auto row = slice(x, 0, 1, 2);
  x = {};
  CHECK(other.deletions == 0);
  enqueue<cpu<0>>([] { std::this_thread::sleep_for(std::chrono::milliseconds(20)); });
  const auto later = row + 1.0F;
  row = {};
  CHECK(other.deletions == 1);
  CHECK(to_vector(later) == std::vector<float>{4, 6, 8});
}

TEST_CASE("from_dlpack takes plain, scalar and empty tensors") {
  producer other;
  DLTensor& plain = other.managed.dl_tensor;
  CHECK(to_vector(from_dlpack<float, cpu<0>>(plain)) == std::vector<float>{0, 1, 2, 3, 4, 5});
  const DLTensor scalar{plain.data, plain.device, 0, plain.dtype, nullptr, nullptr, 12};
  CHECK(to_scalar(from_dlpack<float, cpu<0>>(scalar)) == 3);
  CHECK(other.deletions == 0);
  other.extents[0] = 0;
  plain.data = nullptr;
  CHECK(from_dlpack<float, cpu<0>>(&other.managed).shape() == shape{0, 3});
  CHECK(other.deletions == 1);
}

TEST_CASE("a tensor that from_dlpack refuses stays its caller's") {
  static std::int64_t backwards[]{-3, 1};
  const std::pair<void (*)(DLTensor&), const char*> cases[]{
      {[](DLTensor& x) { x.device = {kDLCUDA, 1}; }, "on cuda:1, not on cpu<0>"},
      {[](DLTensor& x) { x.device = {kDLMetal, 0}; }, "device type 8"},
      {[](DLTensor& x) { x.dtype.bits = 64; }, "float64, not float32"},
      {[](DLTensor& x) { x.dtype.code = kDLInt; }, "int32, not float32"},
      {[](DLTensor& x) { x.dtype.lanes = 4; }, "float32x4"},
      {[](DLTensor& x) { x.ndim = 7; }, "7 axes"},
      {[](DLTensor& x) { x.shape = nullptr; }, "shape is null"},
      {[](DLTensor& x) { x.strides = backwards; }, "[-3, 1]"},
      {[](DLTensor& x) { x.byte_offset = 2; }, "not aligned"},
      {[](DLTensor& x) { x.data = nullptr; }, "pointer is null"}};
  for (const auto& [damage, words] : cases) {
    producer other;
    damage(other.managed.dl_tensor);
    check_mentions(message_of<usage_error>([&] { from_dlpack<float, cpu<0>>(&other.managed); }),
                   {"from_dlpack", words});
    CHECK(other.deletions == 0);
  }
}

DEVICE_TEST("to_dlpack shares a view's memory until the consumer deletes it") {
  const std::size_t before = memory_usage<D>().in_use;
  auto x = slice(transpose(from_vector<float, D>({0, 1, 2, 3, 4, 5}, {2, 3})), 0, 1, 3);
  DLManagedTensor* out = to_dlpack(x);
  const DLTensor& seen = out->dl_tensor;
  CHECK(seen.data == x.data());
  x = {};
  CHECK(seen.device.device_type == (Gpu<D> ? kDLCUDA : kDLCPU));
  CHECK(std::vector(seen.shape, seen.shape + seen.ndim) == std::vector<std::int64_t>{2, 2});
  CHECK(std::vector(seen.strides, seen.strides + seen.ndim) == std::vector<std::int64_t>{1, 3});
  CHECK(memory_usage<D>().in_use == before + 24);
  CHECK(to_vector(from_dlpack<float, D>(out)) == std::vector<float>{1, 4, 2, 5});
  CHECK(memory_usage<D>().in_use == before);
}

TEST_CASE("to_dlpack waits for a transfer that is on its way") {
  enqueue<cpu<1>>([] { std::this_thread::sleep_for(std::chrono::milliseconds(20)); });
  DLManagedTensor* out = to_dlpack(transfer<cpu<0>>(full<std::int32_t, cpu<1>>({}, 12345)));
  CHECK(*static_cast<std::int32_t*>(out->dl_tensor.data) == 12345);
  out->deleter(out);
}

#ifdef DLPACK_MAJOR_VERSION
TEST_CASE("a versioned tensor's read-only flag is kept, and passed on") {
  producer<DLManagedTensorVersioned> other;
  other.managed.version = {2, 0};
  check_mentions(message_of<usage_error>([&] { from_dlpack<float, cpu<0>>(&other.managed); }),
                 {"DLPack 2.0"});
  other.managed.version = {1, 0};
  other.managed.flags = DLPACK_FLAG_BITMASK_READ_ONLY;
  auto x = from_dlpack<float, cpu<0>>(&other.managed);
  check_mentions(message_of<usage_error>([&] { x.mutable_data(); }), {"read-only"});
  check_mentions(message_of<usage_error>([&] { transfer(x + x, x); }), {"read-only"});
  check_mentions(message_of<usage_error>([&] { transfer(ones<float, cpu<1>>({2, 3}), x); }),
                 {"read-only"});
  check_mentions(message_of<usage_error>([&] { (void)to_dlpack(x); }), {"to_dlpack_versioned"});
  CHECK(to_vector(x) == std::vector<float>{0, 1, 2, 3, 4, 5});
  DLManagedTensorVersioned* shared = to_dlpack_versioned(x);
  DLManagedTensorVersioned* fresh = to_dlpack_versioned(ones<bool, cpu<0>>({2}));
  x = {};
  CHECK(shared->version.major == 1);
  CHECK(shared->flags == DLPACK_FLAG_BITMASK_READ_ONLY);
  CHECK(fresh->flags == 0);
  CHECK(fresh->dl_tensor.dtype.code == kDLBool);
  CHECK(other.deletions == 0);
  for (auto* done : {shared, fresh}) done->deleter(done);
  CHECK(other.deletions == 1);
}
#endif
