// Running a shell command from a text to a text.
#pragma once

#include <sys/stat.h>

#include <cstdio>
#include <memory>

#include "../common/process.hpp"

namespace grpo {

/// A file without a name. Unlike with a pipe, a command may read and write in any order, or not at
/// all.
class spool {
 public:
  explicit spool(const std::string& text = "") : file_(std::tmpfile()) {
    if (!file_ || std::fwrite(text.data(), 1, text.size(), file_.get()) != text.size() ||
        std::fflush(file_.get()) != 0 || lseek(descriptor(), 0, SEEK_SET) != 0)
      throw std::system_error(errno, std::generic_category(), "cannot get a temporary file");
  }

  int descriptor() const { return fileno(file_.get()); }

  off_t size() const {
    struct stat status{};
    return fstat(descriptor(), &status) == 0 ? status.st_size : 0;
  }

  std::string text() const {
    std::string all(static_cast<std::size_t>(size()), '\0');
    if (pread(descriptor(), all.data(), all.size(), 0) != std::ssize(all))
      throw std::system_error(errno, std::generic_category(), "wrote what cannot be read");
    return all;
  }

 private:
  struct closer {
    void operator()(std::FILE* file) const { std::fclose(file); }
  };
  std::unique_ptr<std::FILE, closer> file_;
};

/// What the command writes when it reads `text`. An error's message follows the command's name.
inline std::string filtered(const examples::process_group& group, const std::string& command,
                            const std::string& text, double seconds) {
  using namespace examples;
  const spool input(text), output;
  const pid_t child = start_shell(command, input.descriptor(), output.descriptor(), group.id());
  const deadline end = after(seconds);
  const auto status =
      wait_for(child, group, [&] { return output.size() <= most_output && !is_past(end); });
  if (output.size() > most_output) throw std::runtime_error("wrote more than 64 MiB");
  if (!status) throw std::runtime_error("took longer than --reward-timeout allows");
  require_success(*status);
  return output.text();
}

}  // namespace grpo
