// SPDX-License-Identifier: GPL-2.0 OR BSD-3-Clause
/* For the sanitizer: the place in a program's source from which it has called a verb. */

#define _GNU_SOURCE
#include <dlfcn.h>
#include <execinfo.h>
#include <search.h>
#include <stdio.h>
#ifdef HAVE_BACKTRACE
#include <backtrace.h>
#endif

#include <rdma/ib_user_ioctl_cmds.h>

#include "vrdma.h"

/* Enough to get past this library, libibverbs and their inline functions. */
#define MAX_FRAMES	12

/* What is known of a return address. */
struct frame {
	void *address;
	/* It lies in the verbs themselves, so the place is further up the stack. */
	bool is_in_verbs;
	uint32_t place;
};

/* A frame while it is looked up. */
struct lookup {
	char *text;
	bool is_in_verbs;
};

static bool starts_with(const char *text, const char *start)
{
	return !strncmp(text, start, strlen(start));
}

#ifdef HAVE_BACKTRACE
static void ignore_error(void *data, const char *message, int error)
{
}

/* Is called for each function that is inlined there, the innermost first. */
static int take_line(void *data, uintptr_t address, const char *file, int line,
		     const char *function)
{
	struct lookup *lookup = data;

	if (!file)
		return 0;
	lookup->is_in_verbs = strstr(file, "include/infiniband/") || strstr(file, "include/rdma/");
	if (!lookup->is_in_verbs && asprintf(&lookup->text, "%s:%d", file, line) < 0)
		lookup->text = NULL;
	return !lookup->is_in_verbs;
}

/* Without debug information, an inline verb that was not inlined has only its name. */
static void take_symbol(void *data, uintptr_t address, const char *name, uintptr_t start,
			uintptr_t size)
{
	struct lookup *lookup = data;

	lookup->is_in_verbs |= name && (starts_with(name, "ibv_") || starts_with(name, "__ibv_"));
}

static struct backtrace_state *debug_information;

static void create_state(void)
{
	debug_information = backtrace_create_state(NULL, true, ignore_error, NULL);
}

static void find_line(struct lookup *lookup, uintptr_t address)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	pthread_once(&once, create_state);
	if (debug_information &&
	    !backtrace_pcinfo(debug_information, address, take_line, ignore_error, lookup))
		backtrace_syminfo(debug_information, address, take_symbol, ignore_error, lookup);
}
#else
static void find_line(struct lookup *lookup, uintptr_t address)
{
}
#endif

static uint32_t report_place(struct vrdma_context *ctx, const char *text)
{
	DECLARE_COMMAND_BUFFER(cmd, UVERBS_OBJECT_DEVICE, VRDMA_METHOD_REPORT_PLACE, 2);
	size_t length = strlen(text), kept = min_t(size_t, length, VRDMA_PLACE_BYTES);
	struct vrdma_place place = {};
	uint32_t number = 0;

	memcpy(place.text, text + length - kept, kept);
	fill_attr_in_ptr(cmd, VRDMA_ATTR_REPORT, &place);
	fill_attr_out_ptr(cmd, VRDMA_ATTR_REPORT_PLACE, &number);
	execute_ioctl(&ctx->verbs.context, cmd);
	return number;
}

static void describe(struct vrdma_context *ctx, struct frame *frame)
{
	/* The call itself comes before the address that it returns to. */
	void *call = frame->address - 1;
	struct lookup lookup = {};
	Dl_info module;

	if (!dladdr(call, &module))
		return;
	frame->is_in_verbs = starts_with(basename(module.dli_fname), "libvrdma") ||
			     starts_with(basename(module.dli_fname), "libibverbs") ||
			     starts_with(basename(module.dli_fname), "librdmacm");
	if (frame->is_in_verbs)
		return;
	find_line(&lookup, (uintptr_t)call);
	frame->is_in_verbs = lookup.is_in_verbs;
	if (lookup.text || (!lookup.is_in_verbs &&
			    asprintf(&lookup.text, "%s+%#tx", module.dli_fname,
				     call - module.dli_fbase) >= 0)) {
		frame->place = report_place(ctx, lookup.text);
		free(lookup.text);
	}
}

static int compare_frames(const void *a, const void *b)
{
	const struct frame *x = a, *y = b;

	return (x->address > y->address) - (x->address < y->address);
}

static struct frame find_frame(struct vrdma_context *ctx, void *address)
{
	struct frame frame = { address }, **known = tfind(&frame, &ctx->frames, compare_frames);
	struct frame *kept;

	if (known)
		return **known;
	describe(ctx, &frame);
	kept = malloc(sizeof(*kept));
	if (kept) {
		*kept = frame;
		if (!tsearch(kept, &ctx->frames, compare_frames))
			free(kept);
	}
	return frame;
}

/* The device's number for the place, or zero. The caller holds the context's sanitizer_lock. */
uint32_t vrdma_place(struct vrdma_context *ctx, void *return_address)
{
	struct frame frame = find_frame(ctx, return_address);
	void *stack[MAX_FRAMES];
	int depth = frame.is_in_verbs ? backtrace(stack, MAX_FRAMES) : 0;

	for (int i = 0; i < depth && frame.is_in_verbs; i++)
		frame = find_frame(ctx, stack[i]);
	return frame.place;
}

void vrdma_places_free(struct vrdma_context *ctx)
{
	tdestroy(ctx->frames, free);
}
