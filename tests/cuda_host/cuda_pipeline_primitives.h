// Stands in for the toolkit's header in the host build. A copy spoils its target at once, and
// arrives only when its thread waits, so that a missing wait or barrier changes the result.
#pragma once

#include <cstddef>

void __pipeline_memcpy_async(void* to, const void* from, size_t bytes);
inline void __pipeline_commit() {}
// Only for waiting on all of the thread's copies.
void __pipeline_wait_prior(size_t pending);
