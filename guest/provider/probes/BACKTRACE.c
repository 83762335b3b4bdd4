// SPDX-License-Identifier: GPL-2.0 OR BSD-3-Clause
/* libbacktrace, which comes with GCC on Debian and Ubuntu. */
#include <backtrace.h>

int main(void)
{
	return !backtrace_create_state(NULL, 1, NULL, NULL);
}
