// Writing, checking and reading a training state.
#pragma once

#include <berth/detail/backend/map.hpp>
#include <berth/io/detail/file.hpp>
#include <berth/io/safetensors.hpp>
#include <berth/optim/training_state.hpp>
#include <berth/tensor/detail/graph.hpp>

#include <set>

namespace berth {

BERTH_OUT_OF_LINE training_state::training_state(const std::filesystem::path& path) : file_(path) {
  detail::require_of(path, note(version_key) == detail::text(version),
                     "this training state has format ", detail::printable(note(version_key)),
                     ", but this berth reads format ", version, "; update berth");
}

BERTH_OUT_OF_LINE const std::string& training_state::note(const std::string& key) const {
  const auto found = file_.metadata().find(key);
  detail::require_of(file_.path(), found != file_.metadata().end(),
                     "this is not a training state of this program: it has no '", key, "'");
  return found->second;
}

BERTH_OUT_OF_LINE std::string training_state::stored_as(const detail::state_entry& entry) const {
  for (const std::string& name : entry.names) {
    if (file_.contains(name)) return name;
  }
  return entry.names[0].substr(0, entry.names[0].rfind('#'));
}

BERTH_OUT_OF_LINE void training_state::write(const std::filesystem::path& path,
                                             const detail::optimizer& optimizer,
                                             const detail::array& scale,
                                             const detail::array& good_steps,
                                             const notes_type& notes) {
  using namespace detail;
  safetensors_writer writer;
  for (const auto& [key, value] : notes) writer.set_metadata(key, value);
  writer.set_metadata(version_key, detail::text(version));
  const std::vector<state_entry> entries = access::of(optimizer);
  std::map<std::string, std::vector<const state_entry*>> sharded;
  for (const state_entry& entry : entries) {
    if (!entry.saved) continue;
    if (!entry.part)
      add_erased(writer, entry.names[0], entry.type(), entry.values.extents,
                 [&entry] { return entry.read(); });
    else if (entry.part->axis == region::flat)  // the gather finds the entry by its values
      add_erased(writer, entry.names[0], entry.type(), *entry.part,
                 [&entry] { return entry.values; });
    else
      sharded[entry.names[0]].push_back(&entry);
  }
  for (auto& [name, members] : sharded) {
    std::ranges::sort(members, {}, [](const state_entry* entry) { return entry->part->first; });
    std::vector<array> parts;
    for (const state_entry* entry : members) {
      if (entry->part->axis == 0)
        add_erased(writer, name, entry->type(), *entry->part, [entry] { return entry->read(); });
      else
        parts.push_back(entry->read());
    }
    if (!parts.empty())
      add_joined(writer, name, parts, members[0]->part->whole, members[0]->part->axis);
  }
  if (scale) {
    add_erased(writer, "loss_scale", scale);
    add_erased(writer, "good_steps", good_steps);
  }
  writer.save(path);
}

BERTH_OUT_OF_LINE void training_state::require_match(const detail::optimizer& optimizer) const {
  using namespace detail;
  std::set<std::string> known{"loss_scale", "good_steps"};
  for (const state_entry& entry : access::of(optimizer)) {
    const std::string name = stored_as(entry);
    const shape& extents = entry.part ? entry.part->whole : entry.values.extents;
    require_of(file_.path(), file_.contains(name) && file_.shape_of(name) == extents,
               "the checkpoint has no ", name, " of shape ", extents,
               "; is it from another model or optimizer?");
    known.insert(entry.names.begin(), entry.names.end());
  }
  for (const std::string& name : file_.names()) {
    require_of(file_.path(), known.contains(name), "the checkpoint has ", printable(name),
               ", which this run does not train; is it from another model or optimizer?");
  }
}

BERTH_OUT_OF_LINE void training_state::require_scaler() const {
  detail::require_of(file_.path(), has_loss_scaler(),
                     "the checkpoint has no loss scaler; restore the optimizer alone");
}

BERTH_OUT_OF_LINE void training_state::read_into(detail::optimizer& optimizer) const {
  for (const detail::state_entry& entry : detail::access::of(optimizer)) {
    entry.write(
        load_erased(file_, stored_as(entry), entry.values.place(), entry.type(), entry.part.get()));
  }
}

}  // namespace berth
