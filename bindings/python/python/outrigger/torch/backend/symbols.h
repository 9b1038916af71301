#pragma once

#include <string_view>

namespace outrigger {

// The address of a pointer variable that a loaded library does not export, or null. `exported` is
// any address in that library.
void* find_hidden_pointer(void* exported, std::string_view name);

}  // namespace outrigger
