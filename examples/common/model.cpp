#include "model.hpp"

#include <berth/base/launcher.hpp>
#include <berth/tensor/binding.hpp>
#ifdef BERTH_WITH_PNG
#include <berth/io/png.hpp>
#endif

#include <charconv>
#include <map>
#include <nlohmann/json.hpp>
#include <numeric>
#include <sstream>

namespace examples {
namespace {

/// The pieces between commas, in lower case and without spaces around them.
std::vector<std::string> pieces_of(const std::string& list) {
  std::vector<std::string> pieces;
  std::istringstream stream(list + ",");
  for (std::string piece; std::getline(stream >> std::ws, piece, ',');) {
    piece.erase(piece.find_last_not_of(' ') + 1);
    for (char& letter : piece)
      letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
    pieces.push_back(piece);
  }
  return pieces;
}

}  // namespace

flag model_flags::add_model(command_line& flags) {
  const flag model = flags.text("--model", request.model, "DIR",
                                "A Hugging Face checkpoint folder, or an adapter's folder");
  flags.text("--adapter", request.adapter, "DIR", "A PEFT adapter, to use or to train further");
  flags.choice(
      "--quantize", request.quantize, quant_formats,
      "Quantize a plain checkpoint while loading (default: as the adapter was trained, else " +
          request.default_quantize + ")");
  return model;
}

void model_flags::add_devices(command_line& flags) {
  flags.section("Devices");
  flags.text(
      "--devices", devices, "LIST",
      "auto (default), cuda:1, cuda:0,cuda:1, cpu:0,cpu:1, ...: 1 to 8, in the model's order");
  flags.choice("--dtype", type_, {"f32", "bf16", "f16"},
               "Compute type (default: f32 on CPUs, f16 before sm_80, else bf16)");
  flags.text("--split", split_, "HOW",
             "auto (default), balanced, sequential, or the blocks on each device: 14,18");
  flags.text("--max-memory", max_memory_, "SIZES",
             "A limit for every device, or one for each: 10GiB,14GiB");
}

std::optional<berth::dtype> model_flags::type() const {
  using berth::dtype;
  if (type_.empty()) return {};
  return type_ == "f32" ? dtype::f32 : (type_ == "bf16" ? dtype::bf16 : dtype::f16);
}

std::vector<std::size_t> model_flags::memory_limits() const {
  const std::string& list = max_memory_;
  const std::size_t wanted = berth::parse_devices(devices).size();
  if (list.empty()) return {};
  const std::map<std::string, double> units{{"b", 1},        {"kb", 1e3},     {"mb", 1e6},
                                            {"gb", 1e9},     {"tb", 1e12},    {"kib", 0x1p10},
                                            {"mib", 0x1p20}, {"gib", 0x1p30}, {"tib", 0x1p40}};
  std::vector<std::size_t> limits;
  for (const std::string& piece : pieces_of(list)) {
    std::istringstream stream(piece);
    double amount = 0;
    std::string unit;
    std::getline(stream >> amount >> std::ws, unit);
    const double bytes = units.contains(unit) ? amount * units.at(unit) : 0;
    if (bytes < 1) {
      throw berth::usage_error(
          "--max-memory: '" + list +
          "' is not a positive size with its unit, such as 10GiB or 500MB, or one "
          "for each device, such as 10GiB,14GiB");
    }
    limits.push_back(static_cast<std::size_t>(std::min(bytes, 0x1p62)));
  }
  if (limits.size() == 1 || limits.size() == wanted) return limits;
  throw berth::usage_error("--max-memory: '" + list + "' has " + std::to_string(limits.size()) +
                           " sizes, but --devices has " + std::to_string(wanted) +
                           "; give one size, or one for each device");
}

berth::split_choice model_flags::split(const berth::model_weights& weights) const {
  const std::string& list = split_;
  const std::size_t wanted = berth::parse_devices(devices).size();
  const std::int64_t blocks = weights.config().blocks;
  if (list == "auto") return berth::split_policy::fastest;
  if (list == "balanced") return berth::split_policy::balanced;
  if (list == "sequential") return berth::split_policy::sequential;
  std::vector<std::int64_t> counts;
  for (const std::string& piece : pieces_of(list)) {
    std::uint32_t count = 0;
    const auto [end, problem] = std::from_chars(piece.data(), piece.data() + piece.size(), count);
    if (problem != std::errc{} || *end != '\0') {
      throw berth::usage_error(
          "--split: '" + list +
          "' is not auto, balanced, sequential, or the blocks on each device, such "
          "as 14,18");
    }
    counts.push_back(count);
  }
  if (counts.size() == wanted &&
      std::accumulate(counts.begin(), counts.end(), std::int64_t{0}) == blocks)
    return counts;
  throw berth::usage_error("--split: '" + list + "' needs a count for each device (" +
                           std::to_string(wanted) + "), adding up to the model's blocks (" +
                           std::to_string(blocks) + ")");
}

void model_flags::report_quantization(const berth::model_weights& weights,
                                      std::ostream& out) const {
  const std::string& format = request.quantize;
  const auto& source = weights.source();
  if (format.empty() || format == "off" || !source ||
      !source->config().contains("quantization_config") || berth::read_launcher().rank != 0)
    return;
  const berth::checkpoint stored(source->folder());
  int before = 0;
  int now = 0;
  for (const std::string& name : stored.names()) {
    before += stored.is_quantized(name) ? 1 : 0;
    now += source->is_quantized(name) ? 1 : 0;
  }
  if (before == 0) return;
  out << "warning: --quantize " << format << " has no effect on the " << before
      << " matrices that the checkpoint stores quantized"
      << (now == before ? ", and there are no others\n"
                        : "; it applies to the other " + std::to_string(now - before) + "\n");
}

berth::token_dataset open_data(const std::string& path, const berth::model_weights& weights,
                               berth::dataset_options options, const data_check& check) {
  options.images = weights.config().images;
#ifdef BERTH_WITH_PNG
  options.image_files = &berth::png_files;
#endif
  berth::token_dataset rows(path, options);
  if (check) check(rows);
  for (std::size_t i = 0; i < rows.size() && !options.images; ++i) {
    const std::string problem =
        problem_with_media(weights.config(), rows[i].ids, !rows.extras(i)["images"].empty());
    if (!problem.empty()) throw berth::file_error(rows.origin(i) + ": " + problem);
  }
  return rows;
}

}  // namespace examples
