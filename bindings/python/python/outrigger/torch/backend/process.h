// The process and its Python interpreter, as the rest of the backend needs to know them.
#pragma once

#include "timeouts.h"

namespace outrigger {

// Comes first, with the GIL held.
void start_process();

// Counts the forks that led to this process. A child has its parent's objects but not its threads.
unsigned generation();

// Throws KeyboardInterrupt if Ctrl-C was pressed and would raise that. The script's own signal
// handlers are left until the call has returned, since they may use its tensors or its group.
void check_interrupt();

// Whether the script is handling an exception, other than a successful `sys.exit`.
bool is_script_failing();

// Whether the interpreter is being torn down, so that other threads can never take the GIL again.
bool is_finalizing();

// Never returns in a daemon thread at that time, for which a return to Python aborts the process.
void park_if_finalizing();

}  // namespace outrigger
