// SPDX-License-Identifier: GPL-2.0 OR BSD-3-Clause
/*
 * Telling the device of what the guest does without it: verbs that a fault
 * rule may want to fail, refusals that `vrdma why` should explain, and what
 * the sanitizer needs to know.
 */

#include <linux/wait_bit.h>

#define UVERBS_MODULE_NAME vrdma
#include <rdma/uverbs_named_ioctl.h>

#include "verbs.h"

/* Returns the error of a fault rule, if one fires. */
int vrdma_report_call(struct vrdma_context *ctx, enum vrdma_command verb)
{
	/* These verbs go on working once the device has failed. */
	return vrdma_undo(ctx, verb, NULL, 0);
}

void vrdma_report_refusal(struct vrdma_context *ctx,
			  const struct vrdma_refusal *refusal)
{
	vrdma_command(ctx, VRDMA_COMMAND_REPORT_REFUSAL, refusal,
		      sizeof(*refusal), NULL, 0);
}

/* When this succeeds, the sanitizer knows all that the program has done. */
int vrdma_sync(struct vrdma_context *ctx)
{
	WRITE_ONCE(vrdma_notice(ctx)->unsettled, 0);
	/* Either a check that is queued now is waited for, or it sets the word again. */
	smp_mb();
	return wait_var_event_killable(&ctx->stale_checks, !atomic_read(&ctx->stale_checks)) ?:
	       vrdma_command(ctx, VRDMA_COMMAND_SYNC, NULL, 0, NULL, 0);
}

/* Returns its number, or zero. */
u32 vrdma_report_place(struct vrdma_context *ctx, const struct vrdma_place *place)
{
	struct vrdma_created created = {};

	vrdma_command(ctx, VRDMA_COMMAND_REPORT_PLACE, place, sizeof(*place), &created,
		      sizeof(created));
	return created.number;
}

static int UVERBS_HANDLER(VRDMA_METHOD_REPORT_CALL)(struct uverbs_attr_bundle *attrs)
{
	struct ib_ucontext *ibucontext = ib_uverbs_get_ucontext(attrs);
	u32 verb;
	int err;

	if (IS_ERR(ibucontext))
		return PTR_ERR(ibucontext);
	err = uverbs_copy_from(&verb, attrs, VRDMA_ATTR_REPORT);
	if (err)
		return err;
	if (verb != VRDMA_COMMAND_CALL_QUERY_DEVICE &&
	    verb != VRDMA_COMMAND_CALL_QUERY_PORT &&
	    verb != VRDMA_COMMAND_CALL_QUERY_GID)
		return -EINVAL;
	/* The core has meanings of its own for some errors of a method. */
	err = -vrdma_report_call(&to_vucontext(ibucontext)->ctx, verb);
	return uverbs_copy_to(attrs, VRDMA_ATTR_REPORT_ERROR, &err, sizeof(err));
}

static int UVERBS_HANDLER(VRDMA_METHOD_REPORT_REFUSAL)(struct uverbs_attr_bundle *attrs)
{
	struct ib_ucontext *ibucontext = ib_uverbs_get_ucontext(attrs);
	struct vrdma_refusal refusal;
	int err;

	if (IS_ERR(ibucontext))
		return PTR_ERR(ibucontext);
	err = uverbs_copy_from_or_zero(&refusal, attrs, VRDMA_ATTR_REPORT);
	if (!err)
		vrdma_report_refusal(&to_vucontext(ibucontext)->ctx, &refusal);
	return err;
}

static int UVERBS_HANDLER(VRDMA_METHOD_SYNC)(struct uverbs_attr_bundle *attrs)
{
	struct ib_ucontext *ibucontext = ib_uverbs_get_ucontext(attrs);

	return PTR_ERR_OR_ZERO(ibucontext) ?: vrdma_sync(&to_vucontext(ibucontext)->ctx);
}

static int UVERBS_HANDLER(VRDMA_METHOD_REPORT_PLACE)(struct uverbs_attr_bundle *attrs)
{
	struct ib_ucontext *ibucontext = ib_uverbs_get_ucontext(attrs);
	struct vrdma_place place;
	u32 number;
	int err;

	err = PTR_ERR_OR_ZERO(ibucontext) ?: uverbs_copy_from(&place, attrs, VRDMA_ATTR_REPORT);
	if (err)
		return err;
	number = vrdma_report_place(&to_vucontext(ibucontext)->ctx, &place);
	return uverbs_copy_to(attrs, VRDMA_ATTR_REPORT_PLACE, &number, sizeof(number));
}

static int UVERBS_HANDLER(VRDMA_METHOD_REPORT_MISUSE)(struct uverbs_attr_bundle *attrs)
{
	struct ib_ucontext *ibucontext = ib_uverbs_get_ucontext(attrs);
	struct vrdma_reported_misuse misuse;

	return PTR_ERR_OR_ZERO(ibucontext) ?:
	       uverbs_copy_from(&misuse, attrs, VRDMA_ATTR_REPORT) ?:
	       vrdma_command(&to_vucontext(ibucontext)->ctx, VRDMA_COMMAND_REPORT_MISUSE,
			     &misuse, sizeof(misuse), NULL, 0);
}

DECLARE_UVERBS_NAMED_METHOD(VRDMA_METHOD_REPORT_CALL,
			    UVERBS_ATTR_PTR_IN(VRDMA_ATTR_REPORT,
					       UVERBS_ATTR_TYPE(u32), UA_MANDATORY),
			    UVERBS_ATTR_PTR_OUT(VRDMA_ATTR_REPORT_ERROR,
						UVERBS_ATTR_TYPE(int), UA_MANDATORY));

DECLARE_UVERBS_NAMED_METHOD(VRDMA_METHOD_REPORT_REFUSAL,
			    UVERBS_ATTR_PTR_IN(VRDMA_ATTR_REPORT,
					       UVERBS_ATTR_STRUCT(struct vrdma_refusal, reserved),
					       UA_MANDATORY));

DECLARE_UVERBS_NAMED_METHOD(VRDMA_METHOD_SYNC);

DECLARE_UVERBS_NAMED_METHOD(VRDMA_METHOD_REPORT_PLACE,
			    UVERBS_ATTR_PTR_IN(VRDMA_ATTR_REPORT,
					       UVERBS_ATTR_TYPE(struct vrdma_place), UA_MANDATORY),
			    UVERBS_ATTR_PTR_OUT(VRDMA_ATTR_REPORT_PLACE,
						UVERBS_ATTR_TYPE(u32), UA_MANDATORY));

DECLARE_UVERBS_NAMED_METHOD(VRDMA_METHOD_REPORT_MISUSE,
			    UVERBS_ATTR_PTR_IN(VRDMA_ATTR_REPORT,
					       UVERBS_ATTR_TYPE(struct vrdma_reported_misuse),
					       UA_MANDATORY));

ADD_UVERBS_METHODS(vrdma_report_methods, UVERBS_OBJECT_DEVICE,
		   &UVERBS_METHOD(VRDMA_METHOD_REPORT_CALL),
		   &UVERBS_METHOD(VRDMA_METHOD_REPORT_REFUSAL),
		   &UVERBS_METHOD(VRDMA_METHOD_SYNC),
		   &UVERBS_METHOD(VRDMA_METHOD_REPORT_PLACE),
		   &UVERBS_METHOD(VRDMA_METHOD_REPORT_MISUSE));

const struct uapi_definition vrdma_report_uapi[] = {
	UAPI_DEF_CHAIN_OBJ_TREE(UVERBS_OBJECT_DEVICE, &vrdma_report_methods),
	{}
};
