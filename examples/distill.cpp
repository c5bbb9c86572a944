// Distills a teacher into a student, each on its own devices and on any number of ranks.
// docs/distillation.md is the manual.
#include <berth/train/distillation.hpp>

#include "common/training.hpp"

using namespace berth;

namespace {

using device_ids = std::vector<device_id>;

std::string listed(const device_ids& devices) {
  std::string list;
  for (const device_id each : devices) list += (list.empty() ? "" : ",") + to_string(each);
  return list;
}

/// The student's and the teacher's devices, where either list may be "auto". The teacher gets the
/// larger half of the GPUs, or those that the student has left. If none is left, they share.
std::pair<device_ids, device_ids> divide_devices(const std::string& own,
                                                 const std::string& theirs) {
  const device_ids all = parse_devices("auto");
  const auto beside = [&](const device_ids& taken) {
    device_ids rest = all;
    std::erase_if(rest, [&](device_id id) {
      return id.kind != taken[0].kind || std::ranges::count(taken, id) > 0;
    });
    return rest.empty() ? taken : rest;
  };
  const device_ids student =
      own != "auto" ? parse_devices(own)
      : theirs != "auto"
          ? beside(parse_devices(theirs))
          : device_ids(all.begin(), all.begin() + std::max<std::ptrdiff_t>(std::ssize(all) / 2, 1));
  if (theirs != "auto") return {student, parse_devices(theirs)};
  // GPUs that --devices leaves out may be someone else's.
  return {student, own == "auto" ? beside(student) : student};
}

}  // namespace

int main(int argc, char** argv) try {
  examples::training_program program(
      {.name = "distill",
       .description = "Trains a model to give a teacher's probabilities for each next token.",
       .data = "Token rows, as for finetune; the labels say which tokens count",
       .examples = "Sequences",
       .rate = 2e-4,
       .full_rate = 2e-5,
       .weight_decay = 0.01});
  model_request request{.model = ""};
  std::string teacher_devices = "auto";
  distillation_options distillation;
  examples::command_line& flags = program.flags;
  flags.section("Teacher");
  flags
      .text("--teacher", request.model, "DIR",
            "A checkpoint or an adapter with --model's vocabulary")
      .required();
  flags.choice("--teacher-quantize", request.quantize, examples::quant_formats,
               "As --quantize, for the teacher");
  flags.text(
      "--teacher-devices", teacher_devices, "LIST",
      "As --devices (default: half of the GPUs, or with --devices, the same as the student)");
  flags.number(
      "--beta", distillation.beta, 0,
      "0 is the forward KL divergence (default), 1 the reverse, and between them Jensen-Shannon");
  flags.number("--temperature", distillation.temperature, 0,
               "Divides both models' logits (default 1)");
  flags.number("--cross-entropy-share", distillation.cross_entropy_share, 0,
               "The labels' share of the loss, from 0 (default) to 1");
  if (!program.parse(argc, argv)) return 0;

  const auto [own, theirs] = divide_devices(program.model.devices, teacher_devices);
  const device_kind kind = theirs[0].kind;
  if (theirs.size() > 8 || std::ranges::count(theirs, kind, &device_id::kind) != std::ssize(theirs))
    throw usage_error("--teacher-devices takes 1 to 8 devices of one kind");
  program.model.devices = listed(own);
  program.open();
  opened_model teacher = open_model(request);
  auto [data, evaluation] =
      program.read([&](const token_dataset& rows) { program.refuse_pairs(rows); });
  distillation_job job(program.weights(), program.trained,
                       {decoder_weights<any_family>(teacher.base), std::move(teacher.adapter)},
                       std::move(data), distillation, program.options, std::move(evaluation));

  // The teacher's tags follow the student's, unless the two share their devices.
  if (own != theirs) bind_devices(listed(own) + "," + listed(theirs));
  const bool follows = own != theirs && own[0].kind == kind;
  job.plan_teacher(kind, follows ? static_cast<int>(own.size()) : 0,
                   static_cast<int>(theirs.size()), program.model.type());
  return job.run(program.load(job.student()));
} catch (const std::exception& error) {
  return examples::failed("distill", error);
}
