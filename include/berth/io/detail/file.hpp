// Reading files at offsets, and writing them atomically.
#pragma once

#include <berth/base/error.hpp>

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <map>
#include <system_error>
#include <utility>

namespace berth::detail {

/// Truncates text from a file and replaces control characters, for a one-line message.
BERTH_LAZY inline std::string printable(std::string_view raw) {
  std::string out(raw.substr(0, 200));
  for (char& letter : out) {
    if (static_cast<unsigned char>(letter) < ' ' || letter == '\x7F') letter = '?';
  }
  return raw.size() > out.size() ? out + "..." : out;
}

/// Throws a `file_error` about `where` unless `condition` holds.
template <class... Words>
void require_of(const std::filesystem::path& where, bool condition, const Words&... words) {
  require<file_error>(condition, where, ": ", words...);
}

/// Throws with the system's reason unless the call that came just before has `succeeded`.
inline void require_call(bool succeeded, const char* action, const std::filesystem::path& path) {
  if (succeeded) return;
  const int code = errno;
  fail<file_error>("cannot ", action, " ", path, ": ", std::generic_category().message(code));
}

class descriptor {
 public:
  explicit descriptor(int number) : number_(number) {}
  descriptor(descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  descriptor& operator=(descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~descriptor() {
    if (number_ >= 0) ::close(number_);
  }

  int get() const { return number_; }

 private:
  int number_;
};

/// If it returns false, `errno` has the reason.
inline bool write_all(const descriptor& file, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t put = ::write(file.get(), bytes.data(), bytes.size());
    if (put < 0 && errno == EINTR) continue;
    if (put <= 0) return false;
    bytes.remove_prefix(static_cast<std::size_t>(put));
  }
  return true;
}

/// A regular file, or a link to one. Several threads may read it at once. Reading throws once it
/// has been written to. Renaming, replacing or removing it does no harm, as it stays open.
class input_file {
 public:
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  BERTH_LAZY explicit input_file(std::filesystem::path path)
      : path_(std::move(path)), file_(::open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
    struct stat status{};
    require_call(file_.get() >= 0 && ::fstat(file_.get(), &status) == 0, "open", path_);
    require_of(path_, S_ISREG(status.st_mode), "this is not a regular file");
    size_ = static_cast<std::size_t>(status.st_size);
    modified_ = status.st_mtim;
  }

  const std::filesystem::path& path() const { return path_; }
  std::size_t size() const { return size_; }

  BERTH_LAZY void read(void* to, std::size_t offset, std::size_t bytes) const {
    for (std::size_t done = 0; done < bytes;) {
      const ssize_t got = ::pread(file_.get(), static_cast<char*>(to) + done, bytes - done,
                                  static_cast<off_t>(offset + done));
      if (got < 0 && errno == EINTR) continue;
      require_call(got >= 0, "read", path_);
      require_of(path_, got > 0, "the file changed while it was being read: it became shorter");
      done += static_cast<std::size_t>(got);
    }
    require_unchanged();
  }

  std::string read(std::size_t offset, std::size_t bytes) const {
    std::string out(bytes, '\0');
    read(out.data(), offset, bytes);
    return out;
  }

 private:
  // A write updates mtime before the data, so a check after reading cannot miss one.
  BERTH_LAZY void require_unchanged() const {
    struct stat now{};
    require_call(::fstat(file_.get(), &now) == 0, "read", path_);
    require_of(path_,
               std::cmp_equal(now.st_size, size_) && now.st_mtim.tv_sec == modified_.tv_sec &&
                   now.st_mtim.tv_nsec == modified_.tv_nsec,
               "the file changed while it was being read; start again once it is complete");
  }

  std::filesystem::path path_;
  descriptor file_;
  std::size_t size_ = 0;
  timespec modified_{};
};

/// Files by name, without their folder.
using file_contents = std::map<std::string, std::string>;

/// While it is set, this thread's `output_file`s go there instead of to disk.
BERTH_SHARED inline file_contents*& captured_files() {
  thread_local file_contents* files = nullptr;
  return files;
}

/// Writes under a temporary name. Until `commit`, an earlier file at `path` stays as it is.
class output_file {
 public:
  BERTH_LAZY explicit output_file(std::filesystem::path path) : path_(std::move(path)) {
    if (captured_files() != nullptr) {
      captured_ = &(*captured_files())[path_.filename()];
      captured_->clear();
      return;
    }
    struct stat status{};
    const bool replaces = ::stat(path_.c_str(), &status) == 0;
    require_of(path_, !replaces || S_ISREG(status.st_mode),
               "this exists and is not a regular file; choose another name");
    for (int attempt = 0; file_.get() < 0; ++attempt) {
      temporary_ = text(path_, ".", ::getpid(), "-", attempt, ".partial");
      file_ = descriptor(::open(temporary_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC,
                                replaces ? status.st_mode & 0777 : 0666));
      require_call(file_.get() >= 0 || errno == EEXIST, "write", path_);
    }
  }
  output_file(const output_file&) = delete;
  output_file& operator=(const output_file&) = delete;
  ~output_file() {
    if (!temporary_.empty()) ::unlink(temporary_.c_str());
  }

  void write(std::string_view bytes) {
    if (captured_ != nullptr)
      captured_->append(bytes);
    else
      require_call(write_all(file_, bytes), "write", path_);
  }

  BERTH_LAZY void commit() {
    if (captured_ != nullptr) return;
    require_call(::fsync(file_.get()) == 0 && ::rename(temporary_.c_str(), path_.c_str()) == 0,
                 "write", path_);
    temporary_.clear();
    // Syncs the directory, so that the rename is durable where the file system allows.
    const auto folder = path_.has_parent_path() ? path_.parent_path() : ".";
    const descriptor listing(::open(folder.c_str(), O_RDONLY | O_CLOEXEC));
    if (listing.get() >= 0) ::fsync(listing.get());
  }

 private:
  std::filesystem::path path_;
  std::string temporary_;
  descriptor file_{-1};
  std::string* captured_ = nullptr;
};

BERTH_LAZY inline void write_text(const std::filesystem::path& path, std::string_view contents) {
  output_file file(path);
  file.write(contents);
  file.commit();
}

}  // namespace berth::detail
