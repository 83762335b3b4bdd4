// SPDX-License-Identifier: GPL-2.0 OR BSD-3-Clause
#include <infiniband/driver.h>

int main(void)
{
	return ibv_cmd_reg_dmabuf_mr(NULL, 0, 0, 0, 0, 0, NULL, NULL);
}
