// How a run's outputs reach the job, and the caller's own memory. All run on the job's thread.
#pragma once

#include "schedule/job.hpp"

namespace opstage {

// Where the graph should write the output, or null to let it choose.
ort::Owned<ort::OrtValue> place_for(Job::Output& output, Job& job);
// Keeps what the graph gave, unless it was given a place for that.
void take(Job::Output& output, ort::OrtValue* given, Job& job);
// Copies what was kept to the target, if there is one.
void fill_target(Job::Output& output, Job& job);

}  // namespace opstage
