#include "ort/profile.hpp"

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "base/spin.hpp"
#include "schedule/executor.hpp"

namespace opstage::ort {
namespace {

constexpr uint32_t kProfilingVersion = 25;
constexpr size_t kEnableSlot = 415, kDisableSlot = 416;  // RunOptionsEnableProfiling, and Disable.

template <class... Arguments>
void call(size_t slot, Arguments... arguments) {
  auto table = static_cast<void* const*>(api_base->GetApi(kProfilingVersion));
  api.ReleaseStatus(reinterpret_cast<OrtStatus* (*)(Arguments...)>(table[slot])(arguments...));
}

// The text of a field, in an event that is one line of JSON. Empty if it has none.
std::string field(const std::string& line, const std::string& key) {
  const size_t found = line.find('"' + key + "\" :");
  size_t at = found == line.npos ? found : line.find_first_not_of(' ', found + key.size() + 4);
  if (at == line.npos) return {};
  if (line[at] != '"') return line.substr(at, line.find(',', at) - at);
  std::string text;
  while (++at < line.size() && line[at] != '"') {
    at += line[at] == '\\' && (line[at + 1] == '"' || line[at + 1] == '\\');
    text += line[at];
  }
  return text;
}

int64_t nanoseconds(const std::string& line, const std::string& key) {
  return 1000 * std::atoll(field(line, key).c_str());
}

}  // namespace

bool can_profile_runs() {
  // Asking for a table that it lacks would print an error.
  char* rest = nullptr;
  const long major = std::strtol(api_base->GetVersionString(), &rest, 10);
  return major > 1 || std::atol(rest + 1) >= kProfilingVersion;
}

Profile::Profile(Job& job, const Session& session, OrtRunOptions* options)
    : job_(job), session_(session), options_(options) {
  std::error_code failure;
  folder_ = std::filesystem::temp_directory_path(failure) / "opstage-profile-XXXXXX";
  if (failure || !mkdtemp(folder_.data())) return;
  call(kEnableSlot, options, (folder_ + "/run").c_str());
  job.profiled = true, job.first_op_at = 0;
  began_ = now_ns();
}

Profile::~Profile() {
  if (!std::exchange(job_.profiled, false)) return;
  const int64_t ended = now_ns();
  call(kDisableSlot, options_);
  try {
    report(ended);
  } catch (const std::exception&) {
    // Short of memory or descriptors. That costs the trace these nodes, and the request nothing.
  }
  std::error_code ignored;
  std::filesystem::remove_all(folder_, ignored);
}

void Profile::report(int64_t ended) const {
  constexpr std::string_view kSuffix = "_kernel_time";
  std::map<std::string_view, const std::string*> labels;
  for (const auto& node : session_.nodes()) labels[node->spec.type] = &node->spec.label;
  const Stream& stream = *job_.lane->stream;
  std::vector<Traced> spans;
  int64_t first_op = kNever, last_end = 0;
  for (const auto& entry : std::filesystem::directory_iterator(folder_)) {
    std::ifstream file(entry.path());
    for (std::string line; std::getline(file, line);) {
      std::string name = field(line, "name");
      if (field(line, "cat") != "Node" || !name.ends_with(kSuffix)) continue;
      name.resize(name.size() - kSuffix.size());
      const std::string type = field(line, "op_name");
      const int64_t start = nanoseconds(line, "ts"), end = start + nanoseconds(line, "dur");
      const auto own = labels.find(type);
      if (own != labels.end()) first_op = std::min(first_op, start);
      last_end = std::max(last_end, end);
      spans.push_back({own != labels.end() ? *own->second : "op " + type + " (node '" + name + "')",
                       job_.executor->identity.model, stream.id, stream.key, start, end});
    }
  }
  // Its times are from a moment just after `began_`. A custom op tells which, and so lines up with
  // the work that it launched.
  const int64_t told = job_.first_op_at && first_op != kNever ? job_.first_op_at - first_op : 0;
  const int64_t origin = std::max(began_, std::min(told, ended - last_end));
  for (Traced& span : spans) {
    span.start += origin, span.end += origin;
    job_.executor->device->reports.trace(std::move(span));
  }
}

}  // namespace opstage::ort
