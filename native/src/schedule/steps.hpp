#pragma once

#include "schedule/sequencer.hpp"

namespace opstage {

// Carries out a run of steps: gathers their sequences' state, supplies the mask and the positions,
// and gives each sequence its next state. Throws an Error if the run fails, and a Misfit if its
// outputs cannot be shared out.
void run_steps(Sequencer& sequencer, Job& job);

}  // namespace opstage
