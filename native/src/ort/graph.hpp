#pragma once

#include "ort/session.hpp"
#include "schedule/job.hpp"

namespace opstage::ort {

// A model's pair of sessions: a wide one for a run on every thread, and a narrow one.
class SessionGraph final : public Graph {
 public:
  SessionGraph(std::shared_ptr<Session> wide, std::shared_ptr<Session> narrow);

  void run(Job& job, Arguments& arguments) const override;

  // For each input that is a sequence, a session that makes an empty one, as the C interface
  // cannot.
  std::vector<std::shared_ptr<Session>> empties;

 private:
  OrtValue* give(const Input& input) const;
  Owned<OrtValue> place_for(Output& output, const Arguments& arguments, Job& job) const;
  void take(Output& output, OrtValue* given, Job& job) const;
  Error explain(const Error& reported, const Arguments& arguments) const;

  const std::shared_ptr<Session> wide_, narrow_;
};

std::unique_ptr<Brake> new_brake();

}  // namespace opstage::ort
