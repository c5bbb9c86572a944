// The Hopper kernel's own body against float64, and that the emulation notices faults put into it.
//
// Each emulated PTX operation takes effect as late as the kernel's waits allow, and reports misuse:
// - mbarrier: a phase ends when its arrivals and bytes have come. It reports too many arrivals, a
//   barrier of a block that has ended, and a wait that cannot end.
// - TMA load, with swizzle, edges and multicast: when no thread can go on without it. It reports
//   loading over memory that an unfinished load, wgmma or store uses.
// - wgmma, through its descriptors: at the first wait_group that covers it. It reports an operand
//   that is still being loaded, a missing wgmma.fence, and threads of a warpgroup that differ.
// - TMA store: reads at wait_group.read, and writes at wait_group or the cluster's end. It reports
//   a source that changes before it is read, and a missing proxy fence in the issuing warp.
// - setmaxnreg: when the block has the registers. It reports asking for more than the block gives
//   up.
#include <berth/tensor/binding.hpp>
#include <berth/tensor/create.hpp>
#include <berth/tensor/host.hpp>

#include <mutants/exp_gemm.cuh>
#include <numeric>
#include <simulator/simulator.hpp>
#include <support/test.hpp>

using namespace berth;
using namespace berth::detail;
using testing::doubles;

namespace {

using launcher = bool (*)(cuda_device&, const exp_gemm_kernel&);

/// What the library does with the job.
bool as_registered(cuda_device& target, const exp_gemm_kernel& job) {
  launch_listed(target, job);
  return true;
}

struct slab {
  i64 rows, columns, depth;
  i64 first_column = 0;
};

/// Three tiles for each cluster and six steps for each tile, so that every stage is used again.
constexpr slab several_tiles{.rows = 300, .columns = 600, .depth = 328};

/// What the kernel must leave as it is: the ends of E's rows, and the sums of earlier slabs.
constexpr float untouched = -7;

/// Rows of `depth` values, with NaN between them.
std::vector<float> padded_batch(i64 rows, i64 depth, i64 stride, u64 seed, float deviation) {
  std::vector<float> values;
  for (i64 i = 0; i < rows * stride; ++i) {
    const float drawn = deviation * normal_from(random_bits(seed, static_cast<u64>(i)));
    values.push_back(i % stride < depth ? static_cast<float>(bf16(drawn)) : NAN);
  }
  return values;
}

/// The largest relative error.
double largest_share(const std::vector<double>& got, const std::vector<double>& want) {
  std::vector<double> ratios = got;
  for (std::size_t i = 0; i < got.size(); ++i) ratios[i] = got[i] == want[i] ? 1 : got[i] / want[i];
  return testing::largest_error(ratios, std::vector<double>(want.size(), 1));
}

struct kernel_results {
  std::vector<double> e, sums, peaks;
};

/// A slab's operands. Every fifth row does not count, and some labels lie in other slabs.
class slab_case {
 public:
  explicit slab_case(slab size) : size_(size) {
    for (i64 row = 0; row < size.rows; ++row) {
      const bool counts = row % 5 != 4;
      const i64 label = row % 3 == 0 ? end_ - 1 : row * 7919 % (end_ + 300);
      labels_.push_back(counts ? static_cast<int>(label) : nothing);
      offsets_.push_back(counts ? static_cast<float>(row % 7 - 3) : infinity);
    }
  }

  kernel_results computed(launcher launch) const {
    using test_gpu = gpu<1>;
    const auto x = from_vector<bf16, test_gpu>(x_);
    const auto w = from_vector<bf16, test_gpu>(w_);
    const auto labels = from_vector<int, test_gpu>(labels_);
    const auto offsets = from_vector<float, test_gpu>(offsets_);
    const auto e = full<bf16, test_gpu>({size_.rows, e_stride_}, untouched);
    const auto sums =
        full<float, test_gpu>({divide_up(end_, epilogue_tile), size_.rows}, untouched);
    const auto peaks =
        empty<float, test_gpu>({divide_up(size_.columns, epilogue_tile), size_.rows});
    epilogue_chunk chunk{};
    chunk.hidden = {{x.mutable_data(), dtype::bf16}, stride_};
    chunk.weight = {{w.mutable_data(), dtype::bf16}, stride_};
    chunk.rows = size_.rows;
    chunk.depth = size_.depth;
    chunk.scale = scale;
    chunk.labels = labels.mutable_data();
    chunk.offsets = offsets.mutable_data();
    chunk.sums = sums.mutable_data();
    chunk.peaks = peaks.mutable_data();
    chunk.e = {{e.mutable_data(), dtype::bf16}, e_stride_};
    REQUIRE(launch(static_cast<cuda_device&>(device_for<test_gpu>()),
                   {chunk, size_.first_column, size_.columns, false}));
    return {doubles(to_vector(e)), doubles(to_vector(sums)), doubles(to_vector(peaks))};
  }

  kernel_results expected() const {
    const auto count = [](i64 value) { return static_cast<std::size_t>(value); };
    const std::size_t rows = count(size_.rows);
    const std::size_t tiles = count(divide_up(size_.columns, epilogue_tile));
    const std::size_t earlier = count(size_.first_column / epilogue_tile) * rows;
    kernel_results want{.e = std::vector<double>(rows * count(e_stride_), untouched),
                        .sums = std::vector<double>(earlier, untouched),
                        .peaks = std::vector<double>(tiles * rows, -HUGE_VAL)};
    want.sums.resize(earlier + tiles * rows);
    for (std::size_t row = 0; row < rows; ++row) {
      const float* x = &x_[row * count(stride_)];
      for (i64 column = 0; column < size_.columns; ++column) {
        const i64 word = size_.first_column + column;
        const double logit =
            scale * std::inner_product(x, x + size_.depth, &w_[count(word * stride_)], 0.0);
        const double z = word == labels_[row] ? -HUGE_VAL : logit - offsets_[row];
        const std::size_t item = count(column / epilogue_tile) * rows + row;
        want.e[row * count(e_stride_) + count(column)] = std::exp(z);
        want.sums[earlier + item] += std::exp(z);
        want.peaks[item] = std::max(want.peaks[item], z);
      }
    }
    return want;
  }

 private:
  static constexpr float scale = 0.75F;

  slab size_;
  i64 end_ = size_.first_column + size_.columns;
  i64 stride_ = round_up(size_.depth, 8) + 8, e_stride_ = round_up(size_.columns, 8) + 8;
  std::vector<float> x_ = padded_batch(size_.rows, size_.depth, stride_, 1, 1);
  std::vector<float> w_ =
      padded_batch(end_, size_.depth, stride_, 2, 3 / std::sqrt(static_cast<float>(size_.depth)));
  std::vector<int> labels_;
  std::vector<float> offsets_;
};

/// bf16's rounding, and float's in a logit.
constexpr double e_tolerance = 0x1p-8 + 2e-5;

void check_wrong_values(launcher mutant) {
  const slab_case operands({.rows = 40, .columns = 256, .depth = 64});
  CHECK(largest_share(operands.computed(as_registered).e, operands.expected().e) < e_tolerance);
  CHECK(largest_share(operands.computed(mutant).e, operands.expected().e) > 1);
}

void check_stopped(launcher mutant, const std::string& reason) {
  INFO(reason);
  CHECK_THROWS_AS(slab_case(several_tiles).computed(mutant), device_error);
  const auto violations = simulator::take_violations();
  REQUIRE(violations.size() == 1);
  testing::check_mentions(violations[0], {reason});
}

}  // namespace

TEST_CASE("the Hopper kernel agrees with float64 in every element of ragged slabs") {
  simulator::present_gpus("90a");
  for (const slab& size : {
           slab{.rows = 1, .columns = 1, .depth = 1},
           {.rows = 256, .columns = 256, .depth = 64},
           {.rows = 127, .columns = 129, .depth = 13, .first_column = 512},
           {.rows = 129, .columns = 255, .depth = 65},
           {.rows = 17, .columns = 1283, .depth = 264, .first_column = 256},
           {.rows = 2309,
            .columns = 259,
            .depth = 8},  // a whole band of row tiles, and a short one
           several_tiles,
       }) {
    INFO(size.rows, " x ", size.depth, " x ", size.columns);
    const slab_case operands(size);
    const long before = simulator::wgmma_count();
    const kernel_results got = operands.computed(as_registered);
    const kernel_results want = operands.expected();
    // Four warpgroups share a pair of tiles, and a step of 64 is four wgmmas.
    CHECK(simulator::wgmma_count() - before == 16 * divide_up(size.rows, 256) *
                                                   divide_up(size.columns, 256) *
                                                   divide_up(size.depth, 64));
    CHECK(largest_share(got.e, want.e) < e_tolerance);
    CHECK(largest_share(got.sums, want.sums) < 2e-5);
    CHECK(testing::largest_error(got.peaks, want.peaks) < 2e-5);
  }
}

TEST_CASE("without code for sm_90a the portable kernel runs") {
  simulator::present_gpus("90");
  const slab_case operands({.rows = 9, .columns = 300, .depth = 24});
  CHECK(largest_share(operands.computed(as_registered).e, operands.expected().e) < e_tolerance);
  CHECK(simulator::wgmma_count() == 0);
}

TEST_CASE("a wrong swizzle in the Hopper kernel gives wrong values") {
  simulator::present_gpus("90a");
  check_wrong_values(mutant::operand_swizzle::launch);
  check_wrong_values(mutant::result_swizzle::launch);
}

TEST_CASE("a missing wait in the Hopper kernel is reported") {
  simulator::present_gpus("90a");
  check_stopped(mutant::no_wait_for_loads::launch,
                "a product in shared memory that a load is still");
  check_stopped(mutant::no_wait_for_room::launch, "whose phase has all its arrivals");
  check_stopped(mutant::early_release::launch, "a load in shared memory that a product is still");
  check_stopped(mutant::no_wait_for_sums::launch, "a product is still reading");
  check_stopped(mutant::early_staging::launch, "changed while a store was still reading");
  check_stopped(mutant::no_wait_for_stores::launch, "ends while a store is still reading");
  check_stopped(mutant::no_last_sync::launch, "may not be running");
}

TEST_CASE("a missing fence or a wrong count in the Hopper kernel is reported") {
  simulator::present_gpus("90a");
  check_stopped(mutant::no_proxy_fence::launch, "proxy fence");
  check_stopped(mutant::no_accumulator_fence::launch, "without a fence");
  check_stopped(mutant::no_multicast::launch, "never comes");
  check_stopped(mutant::too_few_bytes::launch, "a load is still writing");
  check_stopped(mutant::too_many_registers::launch, "never comes");
}
