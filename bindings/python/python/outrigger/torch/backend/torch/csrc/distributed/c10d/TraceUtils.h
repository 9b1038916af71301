// Stands in for PyTorch's header of this name, with only what FlightRecorder.hpp needs. That one
// includes the fmt library, whose headers some builds of PyTorch do not ship.
#pragma once

#include <c10/util/ApproximateClock.h>
#include <torch/csrc/profiler/combined_traceback.h>

#include <torch/csrc/distributed/c10d/Utils.hpp>
