// The nodes inside a run, from ONNX Runtime's profile of that run alone.
#pragma once

#include "ort/session.hpp"
#include "schedule/job.hpp"

namespace opstage::ort {

// Versions before 1.25 can profile only a whole session, from when it is made.
bool can_profile_runs();

// Profiles the run that uses these options during its lifetime, and then adds its nodes to the
// trace. If there is no room for the profile's file, the run goes on without.
//
// The session must have no thread pool. A pool's profiler cannot be turned off again, gathers
// figures without bound, and throws in any other run that is in a parallel section as it starts.
class Profile {
 public:
  Profile(Job& job, const Session& session, OrtRunOptions* options);
  ~Profile();
  Profile(const Profile&) = delete;

 private:
  void report(int64_t ended) const;

  Job& job_;
  const Session& session_;
  OrtRunOptions* const options_;
  std::string folder_;
  int64_t began_ = 0;
};

}  // namespace opstage::ort
