// SPDX-License-Identifier: GPL-2.0 OR BSD-3-Clause
#include <arpa/inet.h>

#include "meet.h"

struct meet_window meet(struct end *end, const struct ibv_mr *offered)
{
	char gid[INET6_ADDRSTRLEN];
	struct meet_window window;
	struct end_address peer;

	setvbuf(stdin, NULL, _IONBF, 0);
	setvbuf(stdout, NULL, _IOLBF, 0);
	printf("address %s %u %lx %x %u\n", inet_ntop(AF_INET6, &end->address.gid, gid, sizeof(gid)),
	       end->address.qp_num, (uintptr_t)offered->addr, offered->rkey, end->address.lid);
	CHECK_EQ(sscanf(CHECK(meet_next_line()), "%45s %u %lx %x %hu", gid, &peer.qp_num,
			&window.address, &window.rkey, &peer.lid), 5);
	CHECK_EQ(inet_pton(AF_INET6, gid, &peer.gid), 1);
	end_connect(end, peer);
	puts("connected");
	return window;
}

const char *meet_next_line(void)
{
	static char line[256];

	if (!fgets(line, sizeof(line), stdin))
		return NULL;
	line[strcspn(line, "\n")] = '\0';
	return line;
}
