/* SPDX-License-Identifier: GPL-2.0 OR BSD-3-Clause */
/*
 * The interface of the vrdma device. Generated from crates/abi/src: don't edit.
 * Integers are little-endian unless a field says otherwise.
 */

#ifndef VRDMA_ABI_H
#define VRDMA_ABI_H

#include <linux/types.h>

// The virtqueue that carries commands. Notifying it also wakes a sleeping device.
#define VRDMA_COMMAND_QUEUE 0

// The virtqueue whose buffers the device fills with events.
#define VRDMA_EVENT_QUEUE 1

// The most bytes in a request or a reply, header included.
#define VRDMA_MAX_MESSAGE_BYTES 512

// The guest's kernel is removing what a program has left behind. No fault rule applies.
#define VRDMA_REQUEST_CLEANUP (1ULL << 0)

// Opens `Hello`: "rdma" in memory.
#define VRDMA_MAGIC 1634559090

// The newest version of this interface.
#define VRDMA_ABI_VERSION 4

// The oldest version in which the driver helps the sanitizer.
#define VRDMA_ABI_VERSION_SANITIZER 4

// The oldest version of this interface that is still served.
#define VRDMA_ABI_VERSION_MIN 1

// The most ports on a device. Ports count from 1.
#define VRDMA_MAX_PORTS 4

// The largest MTU of a port's network interface.
#define VRDMA_MAX_FRAME_MTU 9216

// The default P_Key, and the only entry of an Ethernet port's table.
#define VRDMA_PKEY 65535

// In a VLAN field: the traffic has no tag.
#define VRDMA_NO_VLAN 65535

// Unreliable connections.
#define VRDMA_CAP_UC (1ULL << 0)

// Shared receive queues.
#define VRDMA_CAP_SRQ (1ULL << 1)

// Extended reliable connections.
#define VRDMA_CAP_XRC (1ULL << 2)

// Compare-and-swap and fetch-and-add.
#define VRDMA_CAP_ATOMIC (1ULL << 3)

// The FLUSH operation.
#define VRDMA_CAP_FLUSH (1ULL << 4)

// The ATOMIC WRITE operation.
#define VRDMA_CAP_ATOMIC_WRITE (1ULL << 5)

// Memory windows of types 1 and 2B.
#define VRDMA_CAP_WINDOWS (1ULL << 6)

// Fast registration.
#define VRDMA_CAP_FAST_REG (1ULL << 7)

// Multicast for datagram QPs.
#define VRDMA_CAP_MULTICAST (1ULL << 8)

// Resizing completion queues and shared receive queues.
#define VRDMA_CAP_RESIZE (1ULL << 9)

// Completion timestamps.
#define VRDMA_CAP_TIMESTAMP (1ULL << 10)

// Raw packet QPs and flows in unprivileged contexts. Privileged ones always have them.
#define VRDMA_CAP_RAW_PACKET (1ULL << 11)

// Large send offload.
#define VRDMA_CAP_TSO (1ULL << 12)

// Alternate paths.
#define VRDMA_CAP_PATH_MIGRATION (1ULL << 13)

// On-demand paging.
#define VRDMA_CAP_ODP (1ULL << 14)

// Regions of a dma-buf. The device takes no part in it.
#define VRDMA_CAP_DMABUF (1ULL << 15)

// The context's rings are written by the guest's kernel alone, so they may name physical memory.
#define VRDMA_CONTEXT_PRIVILEGED (1ULL << 0)

// In the reply: a fault rule waits for this context's `CallQueryGid`.
#define VRDMA_CONTEXT_REPORTS_GIDS (1ULL << 1)

// In the reply: the sanitizer is on.
#define VRDMA_CONTEXT_SANITIZED (1ULL << 3)

// The port offers RoCE v1 GIDs.
#define VRDMA_PROTOCOL_ROCE_V1 (1ULL << 0)

// The port offers RoCE v2 GIDs.
#define VRDMA_PROTOCOL_ROCE_V2 (1ULL << 1)

// The port has LIDs, and no `PROTOCOL_*`, MAC address or network interface.
#define VRDMA_LINK_LAYER_INFINIBAND 1

// The port has RoCE.
#define VRDMA_LINK_LAYER_ETHERNET 2

// The port's interface is up.
#define VRDMA_PORT_UP (1ULL << 0)

// The interface takes unicast frames for any MAC address.
#define VRDMA_PORT_PROMISCUOUS (1ULL << 1)

// Room for counters. Slots that no `Counter` names are zero.
#define VRDMA_COUNTER_SLOTS 32

// A `Normal` rule takes a copy, and the frame goes on to the other rules.
#define VRDMA_FLOW_DONT_TRAP (1ULL << 0)

// The frame holds IPv4.
#define VRDMA_LAYER_IPV4 (1ULL << 0)

// The frame holds IPv6.
#define VRDMA_LAYER_IPV6 (1ULL << 1)

// The frame holds TCP.
#define VRDMA_LAYER_TCP (1ULL << 2)

// The frame holds UDP.
#define VRDMA_LAYER_UDP (1ULL << 3)

// Hash an IPv4 source address.
#define VRDMA_HASH_SRC_IPV4 (1ULL << 0)

// Hash an IPv4 destination address.
#define VRDMA_HASH_DST_IPV4 (1ULL << 1)

// Hash an IPv6 source address.
#define VRDMA_HASH_SRC_IPV6 (1ULL << 2)

// Hash an IPv6 destination address.
#define VRDMA_HASH_DST_IPV6 (1ULL << 3)

// Hash a TCP source port.
#define VRDMA_HASH_SRC_PORT_TCP (1ULL << 4)

// Hash a TCP destination port.
#define VRDMA_HASH_DST_PORT_TCP (1ULL << 5)

// Hash a UDP source port.
#define VRDMA_HASH_SRC_PORT_UDP (1ULL << 6)

// Hash a UDP destination port.
#define VRDMA_HASH_DST_PORT_UDP (1ULL << 7)

// More fragments follow.
#define VRDMA_IP_MORE_FRAGMENTS (1ULL << 0)

// The packet must not be fragmented.
#define VRDMA_IP_DONT_FRAGMENT (1ULL << 1)

// A device that has an InfiniBand port speaks no older version of this interface.
#define VRDMA_ABI_VERSION_INFINIBAND 3

// The size of a management datagram.
#define VRDMA_MAD_BYTES 256

// Entries in the GID table of an InfiniBand port.
#define VRDMA_GUID_TABLE_LEN 8

// Entries in its P_Key table.
#define VRDMA_PKEY_TABLE_LEN 128

// The Q_Key of QP 1.
#define VRDMA_GSI_QKEY 2147549184

// In `InfinibandPort::state`, as in PortInfo.
#define VRDMA_PORT_STATE_ACTIVE 4

// In `InfinibandPath::source_path_bits`: the packets have a GRH.
#define VRDMA_PATH_GLOBAL (1ULL << 7)

// The unit of the memory that holds rings and doorbells.
#define VRDMA_PAGE_BYTES 4096

// Receives, READs and atomics may write here.
#define VRDMA_ACCESS_LOCAL_WRITE (1ULL << 0)

// Peers may WRITE.
#define VRDMA_ACCESS_REMOTE_WRITE (1ULL << 1)

// Peers may READ.
#define VRDMA_ACCESS_REMOTE_READ (1ULL << 2)

// Peers may use atomics.
#define VRDMA_ACCESS_REMOTE_ATOMIC (1ULL << 3)

// Windows may be bound to the region.
#define VRDMA_ACCESS_MW_BIND (1ULL << 4)

// The first byte has address zero, whatever the iova.
#define VRDMA_ACCESS_ZERO_BASED (1ULL << 5)

// Peers may FLUSH to global visibility.
#define VRDMA_ACCESS_FLUSH_GLOBAL (1ULL << 8)

// Peers may FLUSH to persistence.
#define VRDMA_ACCESS_FLUSH_PERSISTENT (1ULL << 9)

// The extents may cover addresses without memory, as a DMA MR's do. Privileged contexts only.
#define VRDMA_MR_SPARSE (1ULL << 0)

// Change the iova and the extents.
#define VRDMA_REREG_TRANSLATION (1ULL << 0)

// Change the protection domain.
#define VRDMA_REREG_PD (1ULL << 1)

// Change the access flags.
#define VRDMA_REREG_ACCESS (1ULL << 2)

// The length of an ATOMIC WRITE, whose data may be inline whatever the QP's `max_inline_data`.
#define VRDMA_ATOMIC_WRITE_BYTES 8

// The device may write the memory, or needs to.
#define VRDMA_PAGES_WRITABLE (1ULL << 0)

// Queues are rounded up to a power of two, and programs are told the real size.
#define VRDMA_PROFILE_ROUND_QUEUES (1ULL << 0)

// What a send request leaves of its last 64 bytes is room for inline data.
#define VRDMA_PROFILE_SPARE_INLINE (1ULL << 1)

// A post that its queue can't take gets `ENOMEM`, whatever the reason, and not `EINVAL`.
#define VRDMA_PROFILE_POST_ENOMEM (1ULL << 2)

// `ibv_wr_*` takes every opcode of the transport, whatever `send_ops_flags` named.
#define VRDMA_PROFILE_ANY_SEND_OP (1ULL << 3)

// A CQ's arming word holds the consumer's index, and not the producer's.
#define VRDMA_PROFILE_ARM_UNPOLLED (1ULL << 4)

// The raw clock is all in `tv_nsec`.
#define VRDMA_PROFILE_CLOCK_IN_NSEC (1ULL << 5)

// The smallest ring entry.
#define VRDMA_MIN_STRIDE 32

// The largest ring entry.
#define VRDMA_MAX_STRIDE 2048

// A control block's offset is a multiple of this.
#define VRDMA_CONTROL_ALIGNMENT 64

// In a send entry, a large send's header is padded to a multiple of this.
#define VRDMA_TSO_HEADER_ALIGNMENT 16

// Fill in `Completion::timestamp`.
#define VRDMA_CQ_TIMESTAMPS (1ULL << 0)

// Overwrite the oldest entry when full, and raise no error.
#define VRDMA_CQ_IGNORE_OVERRUN (1ULL << 1)

// Every send request gets a completion.
#define VRDMA_QP_SIGNAL_ALL (1ULL << 0)

// The QP does not receive its own multicast datagrams.
#define VRDMA_QP_BLOCK_MULTICAST_LOOPBACK (1ULL << 1)

// The QP carries IP over InfiniBand, so its messages count as frames. Privileged contexts only.
#define VRDMA_QP_INTERFACE (1ULL << 2)

// Selects `state`.
#define VRDMA_ATTR_STATE (1ULL << 0)

// Selects `cur_state`.
#define VRDMA_ATTR_CUR_STATE (1ULL << 1)

// Selects `notify_drained`.
#define VRDMA_ATTR_NOTIFY_DRAINED (1ULL << 2)

// Selects `access`.
#define VRDMA_ATTR_ACCESS (1ULL << 3)

// Selects `pkey_index`.
#define VRDMA_ATTR_PKEY_INDEX (1ULL << 4)

// Selects `port`.
#define VRDMA_ATTR_PORT (1ULL << 5)

// Selects `qkey`.
#define VRDMA_ATTR_QKEY (1ULL << 6)

// Selects `address`.
#define VRDMA_ATTR_ADDRESS (1ULL << 7)

// Selects `path_mtu`.
#define VRDMA_ATTR_PATH_MTU (1ULL << 8)

// Selects `timeout`.
#define VRDMA_ATTR_TIMEOUT (1ULL << 9)

// Selects `retry_count`.
#define VRDMA_ATTR_RETRY_COUNT (1ULL << 10)

// Selects `rnr_retry`.
#define VRDMA_ATTR_RNR_RETRY (1ULL << 11)

// Selects `rq_psn`.
#define VRDMA_ATTR_RQ_PSN (1ULL << 12)

// Selects `max_rd_atomic`.
#define VRDMA_ATTR_MAX_RD_ATOMIC (1ULL << 13)

// Selects `alt_address`, `alt_timeout` and `alt_pkey_index`.
#define VRDMA_ATTR_ALT_PATH (1ULL << 14)

// Selects `min_rnr_timer`.
#define VRDMA_ATTR_MIN_RNR_TIMER (1ULL << 15)

// Selects `sq_psn`.
#define VRDMA_ATTR_SQ_PSN (1ULL << 16)

// Selects `max_dest_rd_atomic`.
#define VRDMA_ATTR_MAX_DEST_RD_ATOMIC (1ULL << 17)

// Selects `migration_state`.
#define VRDMA_ATTR_MIGRATION_STATE (1ULL << 18)

// Selects `dest_qp_num`.
#define VRDMA_ATTR_DEST_QP_NUM (1ULL << 20)

// Set in every stamp, so that zeroed memory holds no entry.
#define VRDMA_STAMP_VALID 2147483648

// How many bytes of the next level one summary byte stands for.
#define VRDMA_DOORBELL_FANOUT 64

// The number of group bytes.
#define VRDMA_DOORBELL_GROUPS 4096

// The number of doorbells in a context.
#define VRDMA_DOORBELLS 262144

// In `CqControl::arm`: notify on a solicited receive or an error.
#define VRDMA_ARM_SOLICITED (1ULL << 32)

// In `CqControl::arm`: notify on any completion.
#define VRDMA_ARM_NEXT (1ULL << 33)

// In `CqControl::arm`: where the count of arming requests starts.
#define VRDMA_ARM_SEQUENCE_SHIFT 34

// Wait for earlier READs and atomics.
#define VRDMA_SEND_FENCE (1ULL << 0)

// Write a completion on success too.
#define VRDMA_SEND_SIGNALED (1ULL << 1)

// Mark the peer's completion as solicited.
#define VRDMA_SEND_SOLICITED (1ULL << 2)

// The entry ends in data, not in `Sge`s.
#define VRDMA_SEND_INLINE (1ULL << 3)

// On a raw packet QP, or for IPoIB on a UD QP: fill in the IPv4, TCP and UDP checksums.
#define VRDMA_SEND_IP_CSUM (1ULL << 4)

// Flush to global visibility.
#define VRDMA_FLUSH_GLOBAL (1ULL << 0)

// Flush to persistence.
#define VRDMA_FLUSH_PERSISTENT (1ULL << 1)

// The buffer starts with 40 bytes of network header.
#define VRDMA_WC_GRH (1ULL << 0)

// `immediate` holds immediate data.
#define VRDMA_WC_WITH_IMM (1ULL << 1)

// The frame holds TCP or UDP over IP, and its checksums are right.
#define VRDMA_WC_IP_CSUM_OK (1ULL << 2)

// `immediate` holds the key that the SEND invalidated.
#define VRDMA_WC_WITH_INV (1ULL << 3)

// The room for the network header before a datagram's payload.
#define VRDMA_GRH_BYTES 40

// The destination QP of a multicast datagram.
#define VRDMA_MULTICAST_QP_NUM 16777215

// In `CreateContext::flags`: the context's rings have this format. It can't be privileged.
#define VRDMA_CONTEXT_RXE_RINGS (1ULL << 2)

// The `CAP_*` that such a context can use.
#define VRDMA_RXE_CAPABILITIES ((((((((VRDMA_CAP_UC | VRDMA_CAP_SRQ) | VRDMA_CAP_ATOMIC) | VRDMA_CAP_FLUSH) | VRDMA_CAP_ATOMIC_WRITE) | VRDMA_CAP_WINDOWS) | VRDMA_CAP_MULTICAST) | VRDMA_CAP_RESIZE) | VRDMA_CAP_ODP)

// In `RxeDatagram::ah_number`: the low 16 bits are a LID, and there is no GRH.
#define VRDMA_RXE_AH_LID 2147483648

// Where its four bits of service level start.
#define VRDMA_RXE_AH_SL_SHIFT 16

// Where its seven source path bits start.
#define VRDMA_RXE_AH_PATH_BITS_SHIFT 20

// The most bytes in the text of a place.
#define VRDMA_PLACE_BYTES 256

// The cause of a failure: in replies, in events, and as a completion's `vendor_err`. A flushed
// request carries the cause that failed its QP. Later versions may add causes.
enum vrdma_cause_code {
	// Nothing failed.
	VRDMA_CAUSE_CODE_NONE = 0,
	// A command or ring entry breaks the format.
	VRDMA_CAUSE_CODE_MALFORMED = 1,
	// The device or this QP doesn't offer that.
	VRDMA_CAUSE_CODE_UNSUPPORTED = 2,
	// The driver and the device have no version in common.
	VRDMA_CAUSE_CODE_VERSION = 3,
	// The request belongs to no current session.
	VRDMA_CAUSE_CODE_SESSION = 4,
	// No such object in this context.
	VRDMA_CAUSE_CODE_HANDLE = 5,
	// Other objects still depend on this one.
	VRDMA_CAUSE_CODE_IN_USE = 6,
	// A size is beyond the device's limits.
	VRDMA_CAUSE_CODE_LIMIT = 7,
	// The guest has as many of these as it may.
	VRDMA_CAUSE_CODE_QUOTA = 8,
	// Only the guest's kernel may do that.
	VRDMA_CAUSE_CODE_PRIVILEGE = 9,
	// The QP can't go from its state to that one.
	VRDMA_CAUSE_CODE_TRANSITION = 10,
	// The transition needs other attributes.
	VRDMA_CAUSE_CODE_ATTRIBUTE_MASK = 11,
	// A value is out of range.
	VRDMA_CAUSE_CODE_VALUE = 12,
	// The guest-physical address is not in shared memory.
	VRDMA_CAUSE_CODE_UNMAPPED = 13,
	// The device has failed.
	VRDMA_CAUSE_CODE_DEVICE_FAILED = 14,
	// The key names no valid region or window.
	VRDMA_CAUSE_CODE_UNKNOWN_KEY = 15,
	// The key belongs to another protection domain or QP.
	VRDMA_CAUSE_CODE_WRONG_PD = 16,
	// The region or window lacks the access right.
	VRDMA_CAUSE_CODE_ACCESS_DENIED = 17,
	// The range leaves the region or window.
	VRDMA_CAUSE_CODE_OUT_OF_BOUNDS = 18,
	// The key can't be bound, registered or invalidated like this.
	VRDMA_CAUSE_CODE_KEY_STATE = 19,
	// The responder's QP doesn't allow the operation.
	VRDMA_CAUSE_CODE_QP_ACCESS = 20,
	// An atomic's address is not a multiple of eight.
	VRDMA_CAUSE_CODE_MISALIGNED = 21,
	// The message is too long for the transport.
	VRDMA_CAUSE_CODE_MESSAGE_TOO_LONG = 22,
	// The message is longer than the receive.
	VRDMA_CAUSE_CODE_RECEIVE_TOO_SMALL = 23,
	// No receive was posted.
	VRDMA_CAUSE_CODE_NO_RECEIVE = 24,
	// `max_rd_atomic` or `max_dest_rd_atomic` is zero.
	VRDMA_CAUSE_CODE_NO_READ_RESOURCES = 25,
	// A port on the path is down.
	VRDMA_CAUSE_CODE_PORT_DOWN = 26,
	// The source GID's entry is empty.
	VRDMA_CAUSE_CODE_NO_SOURCE_GID = 27,
	// No port has the destination's address.
	VRDMA_CAUSE_CODE_NO_ROUTE = 28,
	// The destination port lacks the GID, in that version and VLAN.
	VRDMA_CAUSE_CODE_NO_DESTINATION_GID = 29,
	// The destination guest is not running.
	VRDMA_CAUSE_CODE_PEER_PAUSED = 30,
	// The destination port has no such QP of this transport.
	VRDMA_CAUSE_CODE_NO_SUCH_QP = 31,
	// The destination QP is not ready to receive.
	VRDMA_CAUSE_CODE_PEER_STATE = 32,
	// The destination QP is connected to another.
	VRDMA_CAUSE_CODE_WRONG_PEER = 33,
	// The destination QP expects another PSN.
	VRDMA_CAUSE_CODE_PSN = 34,
	// The destination QP has another Q_Key.
	VRDMA_CAUSE_CODE_QKEY = 35,
	// The two QPs have different path MTUs.
	VRDMA_CAUSE_CODE_PATH_MTU = 36,
	// The packet is larger than a port's MTU.
	VRDMA_CAUSE_CODE_PORT_MTU = 37,
	// The XRC domain has no such SRQ.
	VRDMA_CAUSE_CODE_XRC_SRQ = 38,
	// The completion queue was full.
	VRDMA_CAUSE_CODE_CQ_OVERRUN = 39,
	// The QP was moved to the error state.
	VRDMA_CAUSE_CODE_FLUSHED = 40,
	// A large send's header or MSS is unusable.
	VRDMA_CAUSE_CODE_OFFLOAD = 41,
	// A fault rule fired.
	VRDMA_CAUSE_CODE_INJECTED = 42,
	// A program has exited, or was killed. From here on, the causes are only for `vrdma why`.
	VRDMA_CAUSE_CODE_PROGRAM_ENDED = 43,
	// A program was stopped, or went on.
	VRDMA_CAUSE_CODE_PROGRAM_STOPPED = 44,
	// A guest's QEMU has gone.
	VRDMA_CAUSE_CODE_DISCONNECTED = 45,
	// Nobody listens for the connection.
	VRDMA_CAUSE_CODE_NO_LISTENER = 46,
	// The connection was rejected for another reason.
	VRDMA_CAUSE_CODE_REJECTED = 47,
	// No subnet manager has made the port active, or its administrator doesn't answer.
	VRDMA_CAUSE_CODE_NO_MANAGER = 48,
	// The two P_Keys don't match.
	VRDMA_CAUSE_CODE_PKEY = 49,
	// The administrator knows no such path.
	VRDMA_CAUSE_CODE_NO_PATH = 50,
	// A packet's invariant CRC is wrong.
	VRDMA_CAUSE_CODE_ICRC = 51,
	// Packets or their answers were lost between two guests of one daemon.
	VRDMA_CAUSE_CODE_PACKETS_LOST = 52,
	// No answer came through an uplink.
	VRDMA_CAUSE_CODE_UPLINK_SILENT = 53,
	// A NAK came as a packet, which doesn't say why.
	VRDMA_CAUSE_CODE_PEER_ANSWER = 54,
	// A region that is paged on demand doesn't have the memory yet.
	VRDMA_CAUSE_CODE_PAGE_FAULT = 55,
	// Its program has no such memory there.
	VRDMA_CAUSE_CODE_BAD_ADDRESS = 56,
	// The sanitizer has found something. Nothing fails for it.
	VRDMA_CAUSE_CODE_MISUSE = 57,
};

// What a request asks for. Each line names the body of the request and, after "->", of the reply.
enum vrdma_command {
	// `Hello` -> `DeviceInfo`. Destroys every object and starts a session.
	VRDMA_COMMAND_HELLO = 1,
	// No body -> `Pong`. The driver's heartbeat.
	VRDMA_COMMAND_PING = 2,
	// `PortNumber` -> `PortInfo`.
	VRDMA_COMMAND_QUERY_PORT = 3,
	// `SetPort`.
	VRDMA_COMMAND_SET_PORT = 4,
	// `SetGid`.
	VRDMA_COMMAND_SET_GID = 5,
	// `PortNumber` -> `Counters`.
	VRDMA_COMMAND_QUERY_COUNTERS = 6,
	// `CreateContext` -> `Created`, whose number has `CONTEXT_REPORTS_GIDS` and `CONTEXT_SANITIZED`.
	VRDMA_COMMAND_CREATE_CONTEXT = 7,
	// `Object`.
	VRDMA_COMMAND_DESTROY_CONTEXT = 8,
	// No body -> `Created`.
	VRDMA_COMMAND_ALLOC_PD = 9,
	// `Object`.
	VRDMA_COMMAND_DEALLOC_PD = 10,
	// No body -> `Created`. XRC domains belong to no context.
	VRDMA_COMMAND_ALLOC_XRCD = 11,
	// `Object`.
	VRDMA_COMMAND_DEALLOC_XRCD = 12,
	// `RegMr` -> `Created`, whose number is both the local and the remote key.
	VRDMA_COMMAND_REG_MR = 13,
	// `ReregMr`. The key stays; after a failure the region is unchanged.
	VRDMA_COMMAND_REREG_MR = 14,
	// `AllocMr` -> `Created`, whose number is the first key. Privileged contexts only.
	VRDMA_COMMAND_ALLOC_MR = 15,
	// `Object`.
	VRDMA_COMMAND_DEREG_MR = 16,
	// `AllocMw` -> `Created`, whose number is the first key.
	VRDMA_COMMAND_ALLOC_MW = 17,
	// `Object`.
	VRDMA_COMMAND_DEALLOC_MW = 18,
	// `CreateCq` -> `Created`, with a doorbell.
	VRDMA_COMMAND_CREATE_CQ = 19,
	// `ResizeQueue`.
	VRDMA_COMMAND_RESIZE_CQ = 20,
	// `Object`.
	VRDMA_COMMAND_DESTROY_CQ = 21,
	// `CreateSrq` -> `Created`, whose number XRC senders use.
	VRDMA_COMMAND_CREATE_SRQ = 22,
	// `ResizeQueue`.
	VRDMA_COMMAND_RESIZE_SRQ = 23,
	// `ArmSrq`.
	VRDMA_COMMAND_ARM_SRQ = 24,
	// `Object` -> `SrqInfo`.
	VRDMA_COMMAND_QUERY_SRQ = 25,
	// `Object`.
	VRDMA_COMMAND_DESTROY_SRQ = 26,
	// `CreateQp` -> `Created`, with the QP number and a doorbell.
	VRDMA_COMMAND_CREATE_QP = 27,
	// `ModifyQp`.
	VRDMA_COMMAND_MODIFY_QP = 28,
	// `Object` -> `QpAttributes`.
	VRDMA_COMMAND_QUERY_QP = 29,
	// `Object`.
	VRDMA_COMMAND_DESTROY_QP = 30,
	// `Multicast`.
	VRDMA_COMMAND_ATTACH_MULTICAST = 31,
	// `Multicast`.
	VRDMA_COMMAND_DETACH_MULTICAST = 32,
	// `CreateFlow` -> `Created`.
	VRDMA_COMMAND_CREATE_FLOW = 33,
	// `Object`.
	VRDMA_COMMAND_DESTROY_FLOW = 34,
	// `Echo` -> `Echo`. The device sleeps briefly first, so that its reply comes at a moment that
	// has nothing to do with the notification, even if it shares a processor with the guest.
	VRDMA_COMMAND_ECHO = 35,
	// `Goodbye`. The last command before a reset, where the device finds it. It needs neither a
	// notification nor a reply.
	VRDMA_COMMAND_GOODBYE = 36,
	// `CreateContext`, without flags. Gives the context a longer doorbell area, which starts with
	// the pages of the old one. From here on, the commands are of version 2.
	VRDMA_COMMAND_GROW_CONTEXT = 37,
	// `Refusal`.
	VRDMA_COMMAND_REPORT_REFUSAL = 38,
	// No body. A program calls `ibv_query_device`, which the guest answers by itself. This command
	// and the three after it fail only if a fault rule says so.
	VRDMA_COMMAND_CALL_QUERY_DEVICE = 39,
	// No body. Likewise for `ibv_query_port`.
	VRDMA_COMMAND_CALL_QUERY_PORT = 40,
	// No body. Likewise for `ibv_query_gid`, in a context with `CONTEXT_REPORTS_GIDS`.
	VRDMA_COMMAND_CALL_QUERY_GID = 41,
	// No body. Likewise for `ibv_create_ah`.
	VRDMA_COMMAND_CALL_CREATE_AH = 42,
	// `Program`. Once the context is made, and whenever the program's state changes.
	VRDMA_COMMAND_REPORT_PROGRAM = 43,
	// `SetInfiniband`. From here on, the commands are of version 3.
	VRDMA_COMMAND_SET_INFINIBAND = 44,
	// `PortNumber` -> `InfinibandPort`.
	VRDMA_COMMAND_QUERY_INFINIBAND = 45,
	// `ProcessMad` -> `ProcessMad`.
	VRDMA_COMMAND_PROCESS_MAD = 46,
	// `RegOdpMr` -> `Created`, as for `RegMr`. From here on, the commands are of version 4.
	VRDMA_COMMAND_REG_ODP_MR = 47,
	// `Object`, a QP -> `PageFault`.
	VRDMA_COMMAND_QUERY_FAULT = 48,
	// `EndFault`.
	VRDMA_COMMAND_END_FAULT = 49,
	// `MapPages` -> `PagesChanged`.
	VRDMA_COMMAND_MAP_PAGES = 50,
	// `RegionRange` -> `PagesChanged`. On return the device no longer touches that memory.
	VRDMA_COMMAND_UNMAP_PAGES = 51,
	// No body. The sanitizer looks at the context's `Notice`, and at the sends that it has posted.
	VRDMA_COMMAND_SYNC = 52,
	// `Place` -> `Created`, whose number stands for it in this context; zero if there is no room.
	VRDMA_COMMAND_REPORT_PLACE = 53,
	// `ReportedMisuse`.
	VRDMA_COMMAND_REPORT_MISUSE = 54,
	// `RegionRange`. The program no longer has that part of a pinned region at its address.
	VRDMA_COMMAND_REPORT_STALE = 55,
};

// An index into `Counters`. "Messages" are whole RDMA operations; "frames" are Ethernet frames, or the messages of IPoIB.
enum vrdma_counter {
	// Requests that this port's QPs completed.
	VRDMA_COUNTER_TX_MESSAGES = 0,
	// RDMA payload that left the port, READ responses included.
	VRDMA_COUNTER_TX_BYTES = 1,
	// Requests that this port's QPs served.
	VRDMA_COUNTER_RX_MESSAGES = 2,
	// RDMA payload that entered the port, READ responses included.
	VRDMA_COUNTER_RX_BYTES = 3,
	// SENDs served.
	VRDMA_COUNTER_RX_SENDS = 4,
	// WRITEs served.
	VRDMA_COUNTER_RX_WRITES = 5,
	// READs served.
	VRDMA_COUNTER_RX_READS = 6,
	// Atomics, ATOMIC WRITEs and FLUSHes served.
	VRDMA_COUNTER_RX_ATOMICS = 7,
	// Frames sent.
	VRDMA_COUNTER_TX_FRAMES = 8,
	// Bytes in the frames sent.
	VRDMA_COUNTER_TX_FRAME_BYTES = 9,
	// Frames received.
	VRDMA_COUNTER_RX_FRAMES = 10,
	// Bytes in the frames received.
	VRDMA_COUNTER_RX_FRAME_BYTES = 11,
	// Requests turned away for want of a receive.
	VRDMA_COUNTER_RNR_NAKS_SENT = 12,
	// Requests that a peer turned away for want of a receive.
	VRDMA_COUNTER_RNR_NAKS_RECEIVED = 13,
	// Requests that nobody answered.
	VRDMA_COUNTER_ACK_TIMEOUTS = 14,
	// Send requests that failed, flushes aside.
	VRDMA_COUNTER_REQUESTER_ERRORS = 15,
	// Incoming requests that failed.
	VRDMA_COUNTER_RESPONDER_ERRORS = 16,
	// Packets dropped on the way to the destination port.
	VRDMA_COUNTER_TX_NO_ROUTE = 17,
	// Packets dropped because the port has no such GID, in that version and VLAN.
	VRDMA_COUNTER_RX_NO_GID = 18,
	// Unreliable packets and frames dropped for want of a receive.
	VRDMA_COUNTER_RX_NO_BUFFER = 19,
	// Datagrams dropped for their Q_Key.
	VRDMA_COUNTER_RX_BAD_QKEY = 20,
	// Packets dropped for any other reason.
	VRDMA_COUNTER_RX_DROPPED = 21,
	// The packets that a wire would carry `TxBytes` in.
	VRDMA_COUNTER_TX_PACKETS = 22,
	// The packets that a wire would carry `RxBytes` in.
	VRDMA_COUNTER_RX_PACKETS = 23,
	// Packets dropped for their P_Key.
	VRDMA_COUNTER_RX_BAD_PKEY = 24,
	// Packets dropped for their ICRC.
	VRDMA_COUNTER_RX_BAD_ICRC = 25,
	// Packets dropped because their headers make no sense.
	VRDMA_COUNTER_RX_MALFORMED = 26,
	// Requests and responses dropped because an earlier packet is missing.
	VRDMA_COUNTER_RX_OUT_OF_SEQUENCE = 27,
	// Requests and responses that had arrived before.
	VRDMA_COUNTER_RX_DUPLICATES = 28,
	// Frames dropped because too many were waiting for the device.
	VRDMA_COUNTER_RX_OVERFLOW = 29,
	// Request packets that were sent again.
	VRDMA_COUNTER_TX_RETRANSMITTED = 30,
};

// What happened. Each line says what `Event::handle` names.
enum vrdma_event_kind {
	// A completion queue overran.
	VRDMA_EVENT_KIND_CQ_ERR = 0,
	// A QP failed in a way that no completion can report.
	VRDMA_EVENT_KIND_QP_FATAL = 1,
	// A QP received an invalid request.
	VRDMA_EVENT_KIND_QP_REQ_ERR = 2,
	// A QP received a request that its key doesn't grant.
	VRDMA_EVENT_KIND_QP_ACCESS_ERR = 3,
	// A connected QP received its first request in RTR.
	VRDMA_EVENT_KIND_COMM_EST = 4,
	// A QP in SQD has no message under way.
	VRDMA_EVENT_KIND_SQ_DRAINED = 5,
	// A QP moved to its alternate path.
	VRDMA_EVENT_KIND_PATH_MIG = 6,
	// A QP was asked to move to a path that it doesn't have.
	VRDMA_EVENT_KIND_PATH_MIG_ERR = 7,
	// The device failed, and serves nothing but `Hello`. No handle.
	VRDMA_EVENT_KIND_DEVICE_FATAL = 8,
	// A port's cable was plugged in.
	VRDMA_EVENT_KIND_LINK_UP = 9,
	// A port's cable was pulled.
	VRDMA_EVENT_KIND_LINK_DOWN = 10,
	// A shared receive queue failed.
	VRDMA_EVENT_KIND_SRQ_ERR = 14,
	// A shared receive queue fell below its limit.
	VRDMA_EVENT_KIND_SRQ_LIMIT_REACHED = 15,
	// A failed QP will take nothing more from its shared receive queue.
	VRDMA_EVENT_KIND_QP_LAST_WQE_REACHED = 16,
	// An armed completion queue has a completion.
	VRDMA_EVENT_KIND_COMPLETION = 256,
	// `QueryInfiniband` has another answer for a port.
	VRDMA_EVENT_KIND_PORT_CHANGE = 257,
	// A QP waits for memory, which `QueryFault` names.
	VRDMA_EVENT_KIND_PAGE_FAULT = 258,
};

// Which frames a rule is offered.
enum vrdma_flow_kind {
	// Every frame, in order of priority, until a rule takes it.
	VRDMA_FLOW_KIND_NORMAL = 0,
	// The frames that no `Normal` rule took.
	VRDMA_FLOW_KIND_ALL_DEFAULT = 1,
	// The multicast frames that no `Normal` rule took.
	VRDMA_FLOW_KIND_MULTICAST_DEFAULT = 2,
	// A copy of every frame that enters or leaves the port.
	VRDMA_FLOW_KIND_SNIFFER = 3,
	// What is left and is addressed to the port: for its network interface. Privileged contexts only.
	VRDMA_FLOW_KIND_INTERFACE = 4,
};

// Why a driver resets the device.
enum vrdma_goodbye_reason {
	// The driver is being unloaded, the device unplugged or the guest shut down.
	VRDMA_GOODBYE_REASON_REMOVED = 0,
	// A command was not answered in time.
	VRDMA_GOODBYE_REASON_TIMEOUT = 1,
	// The guest is being suspended.
	VRDMA_GOODBYE_REASON_SUSPEND = 2,
	// A locked instruction lost a write of the device.
	VRDMA_GOODBYE_REASON_NOT_ATOMIC = 3,
};

// Whether an alternate path stands by.
enum vrdma_migration_state {
	// It does not.
	VRDMA_MIGRATION_STATE_MIGRATED = 0,
	// It was just loaded.
	VRDMA_MIGRATION_STATE_REARM = 1,
	// It does.
	VRDMA_MIGRATION_STATE_ARMED = 2,
};

// What the sanitizer can find.
enum vrdma_misuse_kind {
	// The buffer of a SEND or a WRITE has changed before its completion.
	VRDMA_MISUSE_KIND_SEND_BUFFER_CHANGED = 0,
	// The buffer of a receive, a READ or an atomic was written before its completion.
	VRDMA_MISUSE_KIND_RECEIVE_BUFFER_WRITTEN = 1,
	// A region was used after its memory had been unmapped or replaced.
	VRDMA_MISUSE_KIND_STALE_REGION = 2,
	// A region was deregistered while a request used it.
	VRDMA_MISUSE_KIND_REGION_IN_USE = 3,
	// A send queue is full, and none of its requests is signaled. The guest reports it.
	VRDMA_MISUSE_KIND_NOTHING_SIGNALED = 4,
	// More completions are due than their queue holds.
	VRDMA_MISUSE_KIND_CQ_TOO_SMALL = 5,
	// A completion queue's events were not acknowledged. The guest reports it, with their number.
	VRDMA_MISUSE_KIND_UNACKNOWLEDGED_EVENTS = 6,
	// A program waits for the event of a completion that came before arming. The guest reports it.
	VRDMA_MISUSE_KIND_MISSED_COMPLETION = 7,
	// A kernel request's buffer was never mapped for DMA. The guest reports it.
	VRDMA_MISUSE_KIND_DMA_NOT_MAPPED = 8,
	// It was unmapped before the request's completion. The guest reports it.
	VRDMA_MISUSE_KIND_DMA_UNMAPPED_EARLY = 9,
	// A program has left objects behind.
	VRDMA_MISUSE_KIND_LEAK = 10,
	// Two QPs have written the same bytes, in no certain order.
	VRDMA_MISUSE_KIND_OVERLAPPING_WRITES = 11,
};

// The network header of a datagram, numbered as RoCE adapters report it in a completion's `sl`.
enum vrdma_network {
	// A GRH.
	VRDMA_NETWORK_ROCE_V1 = 0,
	// An IPv6 header.
	VRDMA_NETWORK_ROCE_V2_IPV6 = 1,
	// Twenty zero bytes and an IPv4 header.
	VRDMA_NETWORK_ROCE_V2_IPV4 = 2,
	// A GRH if the completion has `WC_GRH`. Connected receives on InfiniBand have this value too.
	VRDMA_NETWORK_INFINIBAND = 3,
};

// What a program has just done. Each line says what `Notice::number` names.
enum vrdma_notice_kind {
	// It has posted to this QP.
	VRDMA_NOTICE_KIND_POSTED = 0,
	// It has posted to this SRQ.
	VRDMA_NOTICE_KIND_POSTED_TO_SRQ = 1,
	// It has made the region with this key.
	VRDMA_NOTICE_KIND_REGISTERED = 2,
	// It polls or arms a CQ, so its requests may go. No number.
	VRDMA_NOTICE_KIND_WAITS = 3,
};

// What has become of a program.
enum vrdma_program_state {
	// It runs, or sleeps.
	VRDMA_PROGRAM_STATE_RUNNING = 0,
	// A signal or a debugger has stopped it.
	VRDMA_PROGRAM_STATE_STOPPED = 1,
	// It has exited, and its objects are about to be destroyed.
	VRDMA_PROGRAM_STATE_EXITED = 2,
	// The same, by a signal.
	VRDMA_PROGRAM_STATE_KILLED = 3,
};

// The state of a queue pair.
enum vrdma_qp_state {
	// Nothing is configured, and the device reads neither ring.
	VRDMA_QP_STATE_RESET = 0,
	// Receives may be posted.
	VRDMA_QP_STATE_INIT = 1,
	// Ready to receive.
	VRDMA_QP_STATE_RTR = 2,
	// Ready to send.
	VRDMA_QP_STATE_RTS = 3,
	// The send queue is draining or drained.
	VRDMA_QP_STATE_SQD = 4,
	// The send queue of an unreliable QP has failed.
	VRDMA_QP_STATE_SQE = 5,
	// Every request is flushed.
	VRDMA_QP_STATE_ERR = 6,
};

// The transport of a queue pair.
enum vrdma_qp_type {
	// QP 0 of an InfiniBand port. Privileged contexts only.
	VRDMA_QP_TYPE_SMI = 0,
	// QP 1 of a port. Privileged contexts only.
	VRDMA_QP_TYPE_GSI = 1,
	// Reliable connection.
	VRDMA_QP_TYPE_RC = 2,
	// Unreliable connection.
	VRDMA_QP_TYPE_UC = 3,
	// Unreliable datagram.
	VRDMA_QP_TYPE_UD = 4,
	// Ethernet frames.
	VRDMA_QP_TYPE_RAW_PACKET = 8,
	// The sending end of an extended reliable connection: no receive queue.
	VRDMA_QP_TYPE_XRC_INI = 9,
	// The receiving end: an XRC domain, and no PD, CQ or buffer.
	VRDMA_QP_TYPE_XRC_TGT = 10,
};

// What was wrong. Below 32, so that a word can hold a set of them.
enum vrdma_refused_field {
	// Nothing.
	VRDMA_REFUSED_FIELD_NONE = 0,
	// The QP is in the `QpState` in `value`.
	VRDMA_REFUSED_FIELD_QP_STATE = 1,
	// The QP has no such queue.
	VRDMA_REFUSED_FIELD_NO_QUEUE = 2,
	// The queue's `limit` requests are outstanding.
	VRDMA_REFUSED_FIELD_QUEUE_FULL = 3,
	// The transport or this way of posting lacks the opcode in `value`.
	VRDMA_REFUSED_FIELD_OPCODE = 4,
	// `send_ops_flags` left out the opcode in `value`.
	VRDMA_REFUSED_FIELD_SEND_OPS_FLAGS = 5,
	// The request has too many SGEs.
	VRDMA_REFUSED_FIELD_NUM_SGE = 6,
	// The request has too much inline data.
	VRDMA_REFUSED_FIELD_INLINE_LENGTH = 7,
	// The opcode in `value` can't be inline.
	VRDMA_REFUSED_FIELD_INLINE_FLAG = 8,
	// A datagram has no address handle.
	VRDMA_REFUSED_FIELD_AH = 9,
	// A bind has no window.
	VRDMA_REFUSED_FIELD_MW = 10,
	// A large send's header is too long.
	VRDMA_REFUSED_FIELD_HDR_SZ = 11,
	// An address or an SRQ number was set before any request, or on a QP of another type.
	VRDMA_REFUSED_FIELD_DESTINATION = 12,
	// The attribute of this name is out of range, as are those that follow.
	VRDMA_REFUSED_FIELD_MAX_SEND_WR = 13,
	// Of a QP.
	VRDMA_REFUSED_FIELD_MAX_RECV_WR = 14,
	// Of a QP.
	VRDMA_REFUSED_FIELD_MAX_SEND_SGE = 15,
	// Of a QP.
	VRDMA_REFUSED_FIELD_MAX_RECV_SGE = 16,
	// Of a QP.
	VRDMA_REFUSED_FIELD_MAX_INLINE_DATA = 17,
	// Of a QP.
	VRDMA_REFUSED_FIELD_MAX_TSO_HEADER = 18,
	// Of a CQ.
	VRDMA_REFUSED_FIELD_CQE = 19,
	// Of an SRQ.
	VRDMA_REFUSED_FIELD_MAX_WR = 20,
	// Of an SRQ.
	VRDMA_REFUSED_FIELD_MAX_SGE = 21,
	// The guest's programs have `limit` address handles.
	VRDMA_REFUSED_FIELD_MAX_AH = 22,
};

// The verb that was refused.
enum vrdma_refused_verb {
	// `ibv_post_send` or `ibv_bind_mw`.
	VRDMA_REFUSED_VERB_POST_SEND = 0,
	// `ibv_wr_complete`.
	VRDMA_REFUSED_VERB_WR_COMPLETE = 1,
	// `ibv_post_recv` or `ibv_post_wq_recv`.
	VRDMA_REFUSED_VERB_POST_RECV = 2,
	// `ibv_post_srq_recv`.
	VRDMA_REFUSED_VERB_POST_SRQ_RECV = 3,
	// `ibv_create_qp`.
	VRDMA_REFUSED_VERB_CREATE_QP = 4,
	// `ibv_create_cq`.
	VRDMA_REFUSED_VERB_CREATE_CQ = 5,
	// `ibv_resize_cq`.
	VRDMA_REFUSED_VERB_RESIZE_CQ = 6,
	// `ibv_create_srq`.
	VRDMA_REFUSED_VERB_CREATE_SRQ = 7,
	// `ibv_modify_srq`.
	VRDMA_REFUSED_VERB_MODIFY_SRQ = 8,
	// `ibv_create_ah`.
	VRDMA_REFUSED_VERB_CREATE_AH = 9,
};

// What completed, numbered as libibverbs does.
enum vrdma_wc_opcode {
	// A SEND.
	VRDMA_WC_OPCODE_SEND = 0,
	// A WRITE.
	VRDMA_WC_OPCODE_RDMA_WRITE = 1,
	// A READ.
	VRDMA_WC_OPCODE_RDMA_READ = 2,
	// A compare-and-swap.
	VRDMA_WC_OPCODE_COMP_SWAP = 3,
	// A fetch-and-add.
	VRDMA_WC_OPCODE_FETCH_ADD = 4,
	// A bind.
	VRDMA_WC_OPCODE_BIND_MW = 5,
	// A local invalidation.
	VRDMA_WC_OPCODE_LOCAL_INV = 6,
	// A large send.
	VRDMA_WC_OPCODE_TSO = 7,
	// A FLUSH.
	VRDMA_WC_OPCODE_FLUSH = 8,
	// An ATOMIC WRITE.
	VRDMA_WC_OPCODE_ATOMIC_WRITE = 9,
	// A fast registration.
	VRDMA_WC_OPCODE_REG_MR = 32,
	// A receive that a SEND or a frame filled.
	VRDMA_WC_OPCODE_RECV = 128,
	// A receive that a WRITE with immediate data took.
	VRDMA_WC_OPCODE_RECV_RDMA_WITH_IMM = 129,
};

// The ring that a completed request came from.
enum vrdma_wc_queue {
	// The QP's send ring: its slots up to and including `index` are free.
	VRDMA_WC_QUEUE_SEND = 0,
	// The QP's receive ring: likewise.
	VRDMA_WC_QUEUE_RECV = 1,
	// The QP's shared receive queue.
	VRDMA_WC_QUEUE_SRQ = 2,
	// An XRC SRQ, whose cookie the completion holds in place of a QP's.
	VRDMA_WC_QUEUE_XRC_SRQ = 3,
};

// How a request ended.
enum vrdma_wc_status {
	// It worked.
	VRDMA_WC_STATUS_SUCCESS = 0,
	// The message doesn't fit the buffers, or the transport.
	VRDMA_WC_STATUS_LOC_LEN_ERR = 1,
	// The request is malformed, or not allowed on this QP.
	VRDMA_WC_STATUS_LOC_QP_OP_ERR = 2,
	// A local key doesn't grant the access.
	VRDMA_WC_STATUS_LOC_PROT_ERR = 4,
	// The QP had failed before the request's turn.
	VRDMA_WC_STATUS_WR_FLUSH_ERR = 5,
	// A bind, fast registration or local invalidation was refused.
	VRDMA_WC_STATUS_MW_BIND_ERR = 6,
	// The response made no sense.
	VRDMA_WC_STATUS_BAD_RESP_ERR = 7,
	// An incoming WRITE with immediate data broke the protection rules.
	VRDMA_WC_STATUS_LOC_ACCESS_ERR = 8,
	// The responder found the request invalid.
	VRDMA_WC_STATUS_REM_INV_REQ_ERR = 9,
	// The remote key doesn't grant the access.
	VRDMA_WC_STATUS_REM_ACCESS_ERR = 10,
	// The responder failed through no fault of the request.
	VRDMA_WC_STATUS_REM_OP_ERR = 11,
	// Nobody answered.
	VRDMA_WC_STATUS_RETRY_EXC_ERR = 12,
	// The responder never had a receive.
	VRDMA_WC_STATUS_RNR_RETRY_EXC_ERR = 13,
	// The device failed.
	VRDMA_WC_STATUS_FATAL_ERR = 19,
	// Anything else.
	VRDMA_WC_STATUS_GENERAL_ERR = 21,
};

// What a send request does.
enum vrdma_wr_opcode {
	// WRITE.
	VRDMA_WR_OPCODE_RDMA_WRITE = 0,
	// WRITE that also takes a receive, for the immediate data.
	VRDMA_WR_OPCODE_RDMA_WRITE_WITH_IMM = 1,
	// SEND.
	VRDMA_WR_OPCODE_SEND = 2,
	// SEND with immediate data.
	VRDMA_WR_OPCODE_SEND_WITH_IMM = 3,
	// READ.
	VRDMA_WR_OPCODE_RDMA_READ = 4,
	// Compare-and-swap. Has an `AtomicOperands`.
	VRDMA_WR_OPCODE_ATOMIC_CMP_AND_SWP = 5,
	// Fetch-and-add. Has an `AtomicOperands`.
	VRDMA_WR_OPCODE_ATOMIC_FETCH_AND_ADD = 6,
	// Invalidates the local key in `rkey`.
	VRDMA_WR_OPCODE_LOCAL_INV = 7,
	// Binds a window, giving it the key in `rkey`. Has a `BindOperands`.
	VRDMA_WR_OPCODE_BIND_MW = 8,
	// SEND that invalidates the peer's key in `immediate`.
	VRDMA_WR_OPCODE_SEND_WITH_INV = 9,
	// A large send. Has `header_length` bytes of header.
	VRDMA_WR_OPCODE_TSO = 10,
	// FLUSH. Has a `FlushOperands`.
	VRDMA_WR_OPCODE_FLUSH = 14,
	// ATOMIC WRITE of eight inline bytes.
	VRDMA_WR_OPCODE_ATOMIC_WRITE = 15,
	// Fast registration, giving the region the key in `rkey`. Has a `RegOperands`.
	VRDMA_WR_OPCODE_REG_MR = 32,
};

// An address vector. The VLAN and the RoCE version are those of the source GID.
struct vrdma_address {
	// The destination GID.
	__u8 dgid[16];
	// The flow label, 20 bits.
	__u32 flow_label;
	// The destination MAC address, as the guest's kernel resolved it; or an `InfinibandPath`.
	__u8 dmac[6];
	// The source GID's entry in the port's table.
	__u16 sgid_index;
	// The source port.
	__u8 port;
	// The hop limit.
	__u8 hop_limit;
	// The traffic class.
	__u8 traffic_class;
	// The service level, which on Ethernet is the VLAN priority.
	__u8 sl;
};

// Makes an invalid region for fast registration.
struct vrdma_alloc_mr {
	// The protection domain.
	__u32 pd;
	// The most extents that a registration may have.
	__u32 max_extents;
};

// Makes an unbound window.
struct vrdma_alloc_mw {
	// The protection domain.
	__u32 pd;
	// The window's type, 1 or 2.
	__u32 kind;
};

// Asks for one `SrqLimitReached` event.
struct vrdma_arm_srq {
	// The queue.
	__u32 srq;
	// The event comes when fewer requests than this remain; zero disarms.
	__u32 limit;
};

// The operands of an atomic.
struct vrdma_atomic_operands {
	// What to compare with, or what to add.
	__u64 compare_add;
	// What to store if the comparison holds.
	__u64 swap;
};

// The operands of a window's bind.
struct vrdma_bind_operands {
	// The window's first byte, as the region names it.
	__u64 address;
	// The number of bytes; zero unbinds a window of type 1.
	__u64 length;
	// Any key of the window. The new key may differ from it in the low 8 bits only.
	__u32 window;
	// The region's key.
	__u32 lkey;
	// The remote `ACCESS_*` rights, and `ACCESS_ZERO_BASED`.
	__u32 access;
	// The type that the window must have: 1 for the bind verb, 2 for a posted request, 0 for either.
	__u32 kind;
};

// An entry of a completion ring.
struct vrdma_completion {
	// The entry's index with `STAMP_VALID`, written last.
	__u32 stamp;
	// A `WcOpcode`.
	__u8 opcode;
	// A `WcStatus`.
	__u8 status;
	// `WC_*`.
	__u8 flags;
	// A `WcQueue`.
	__u8 queue;
	// From the request.
	__u64 wr_id;
	// From `CreateQp` or `CreateSrq`.
	__u64 cookie;
	// The device's clock, if the queue has `CQ_TIMESTAMPS`.
	__u64 timestamp;
	// The length of the message, with any network header.
	__u32 byte_len;
	// See `WC_WITH_IMM` and `WC_WITH_INV`.
	__u32 immediate;
	// The local QP.
	__u32 qp_num;
	// The QP that sent what was received.
	__u32 src_qp;
	// The request's index in its ring.
	__u32 index;
	// The `CauseCode` of a failure, for `vendor_err`.
	__u16 cause;
	// A received datagram's VLAN ID with the priority in the top 3 bits, or `NO_VLAN`.
	__u16 vlan;
	// A received datagram's source MAC address; or an `InfinibandSource`.
	__u8 smac[6];
	// The QP's port.
	__u8 port;
	// A received datagram's `Network`.
	__u8 network;
};

// A port's counters since the session began.
struct vrdma_counters {
	// Indexed by `Counter`.
	__u64 values[VRDMA_COUNTER_SLOTS];
};

// The part of a completion queue's buffer that the guest writes.
struct vrdma_cq_control {
	// The index of the next completion that the guest will take.
	__u32 consumer;
	// Must be zero.
	__u8 reserved[60];
	// The index of the first completion that may cause the event, one `ARM_*` kind and a new
	// sequence number, in one store.
	__u64 arm;
	// Must be zero.
	__u8 reserved2[56];
};

// Describes a buffer by an array of `Extent`s, which the device copies before it answers.
struct vrdma_extent_list {
	// The guest-physical address of the first `Extent`, a multiple of 16.
	__u64 address;
	// The number of extents, links not counted.
	__u32 count;
	// Must be zero.
	__u32 reserved;
};

// Makes a context: the owner of objects, with a doorbell area of its own.
struct vrdma_create_context {
	// A zeroed `DoorbellArea`, in whole pages. It may end anywhere from the start of `queues` on;
	// the device never looks at the doorbells beyond.
	struct vrdma_extent_list doorbells;
	// `CONTEXT_*`.
	__u32 flags;
	// Must be zero.
	__u32 reserved;
};

// Where a ring lies in its queue's buffer. All zero if the queue has no such ring.
struct vrdma_ring_layout {
	// The first entry, a multiple of the stride.
	__u32 offset;
	// The number of entries, a power of two.
	__u32 entries;
	// Bytes an entry: a power of two from `MIN_STRIDE` to `MAX_STRIDE`.
	__u32 stride;
};

// The zeroed memory of a completion queue or shared receive queue.
struct vrdma_queue_buffer {
	// The buffer, in whole pages.
	struct vrdma_extent_list extents;
	// The ring in it.
	struct vrdma_ring_layout ring;
	// The `CqControl` or `SrqControl` in it, a multiple of 64.
	__u32 control_offset;
};

// Makes a completion queue.
struct vrdma_create_cq {
	// The memory. The stride is the size of a `Completion`.
	struct vrdma_queue_buffer buffer;
	// One more unconsumed completion than this is an overrun. At most the ring's entries.
	__u32 capacity;
	// `CQ_*`.
	__u32 flags;
};

// The fields of a frame, each in network order. Those of a header that is absent are zero.
struct vrdma_flow_fields {
	// The destination MAC address.
	__u8 dst_mac[6];
	// The source MAC address.
	__u8 src_mac[6];
	// The EtherType, after any VLAN tag.
	__u8 ether_type[2];
	// The VLAN tag's priority and ID.
	__u8 vlan_tag[2];
	// The source address; IPv4 takes the first four bytes.
	__u8 src_ip[16];
	// The destination address; IPv4 takes the first four bytes.
	__u8 dst_ip[16];
	// IPv6's flow label.
	__u8 flow_label[4];
	// The TCP or UDP source port.
	__u8 src_port[2];
	// The TCP or UDP destination port.
	__u8 dst_port[2];
	// IPv4's protocol, or IPv6's next header.
	__u8 protocol;
	// IPv4's type of service, or IPv6's traffic class.
	__u8 traffic_class;
	// IPv4's time to live, or IPv6's hop limit.
	__u8 hop_limit;
	// IPv4's three flag bits, `IP_*`.
	__u8 ip_flags;
	// `LAYER_*`.
	__u8 layers;
	// Must be zero.
	__u8 reserved[3];
};

// Narrows a rule to a share of its frames, for receive-side scaling: one rule for each slot of an
// indirection table. All zero takes every frame.
struct vrdma_flow_share {
	// The key of the Toeplitz hash.
	__u8 key[40];
	// The bits of the hash that choose a slot.
	__u16 slot_mask;
	// The slot that this rule stands for.
	__u16 slot;
	// `HASH_*`. Those that the frame has are hashed, in the order of their bits.
	__u8 fields;
	// Must be zero.
	__u8 reserved[3];
};

// Adds a rule. It matches a frame whose fields equal `value` in every bit that `mask` sets.
struct vrdma_create_flow {
	// The raw packet QP that gets the frames.
	__u32 qp;
	// Lower numbers come first. All matching rules of the same priority get the frame.
	__u16 priority;
	// The port.
	__u8 port;
	// A `FlowKind`.
	__u8 kind;
	// `FLOW_*`.
	__u8 flags;
	// Must be zero.
	__u8 reserved[7];
	// What to look for.
	struct vrdma_flow_fields value;
	// Where to look.
	struct vrdma_flow_fields mask;
	// Which of the matching frames to take.
	struct vrdma_flow_share share;
};

// Makes a queue pair, in the RESET state. Handles that its type has no use for are zero.
struct vrdma_create_qp {
	// Zeroed memory for the rings and the control block, in whole pages.
	struct vrdma_extent_list buffer;
	// Comes back in the QP's completions.
	__u64 cookie;
	// The send queue.
	struct vrdma_ring_layout send_ring;
	// The receive queue; none with an SRQ.
	struct vrdma_ring_layout recv_ring;
	// The `QpControl` in the buffer, a multiple of 64.
	__u32 control_offset;
	// The protection domain.
	__u32 pd;
	// The completion queue of sends. May be zero without a send ring.
	__u32 send_cq;
	// The completion queue of receives. May be zero without a receive ring or SRQ.
	__u32 recv_cq;
	// The shared receive queue, or zero.
	__u32 srq;
	// The XRC domain of an `XrcTgt`.
	__u32 xrcd;
	// The most gather entries in a send request.
	__u16 max_send_sge;
	// The most scatter entries in a receive request.
	__u16 max_recv_sge;
	// The most inline bytes in a send request.
	__u16 max_inline_data;
	// The most header bytes in a large send.
	__u16 max_tso_header;
	// A `QpType`.
	__u8 qp_type;
	// `QP_SIGNAL_ALL`, `QP_BLOCK_MULTICAST_LOOPBACK` and `QP_INTERFACE`.
	__u8 flags;
	// The port of an `Smi` or a `Gsi`; else zero.
	__u8 port;
	// Must be zero.
	__u8 reserved[5];
};

// Makes a shared receive queue.
struct vrdma_create_srq {
	// The memory.
	struct vrdma_queue_buffer buffer;
	// Comes back in the completions of an XRC SRQ.
	__u64 cookie;
	// The protection domain.
	__u32 pd;
	// The most requests that the guest will have posted. At most the ring's entries.
	__u32 capacity;
	// The most scatter entries in a request.
	__u32 max_sge;
	// The XRC domain, or zero for an ordinary SRQ.
	__u32 xrcd;
	// With an XRC domain, the completion queue; else zero.
	__u32 cq;
	// Must be zero.
	__u32 reserved;
};

// The reply to a command that makes an object.
struct vrdma_created {
	// Names the object in commands and events. Never zero, and below 2^24.
	__u32 handle;
	// What peers and work requests call the object: a QP number, an SRQ number or a key.
	__u32 number;
	// The index of the queue's doorbell in its context's doorbell area.
	__u32 doorbell;
	// Must be zero.
	__u32 reserved;
};

// The most that a guest may ask for.
struct vrdma_limits {
	// Bytes in one region.
	__u64 max_mr_size;
	// Pages' worth of bookkeeping for all regions and rings together.
	__u64 max_pages;
	// Bytes in one message.
	__u32 max_message_size;
	// Contexts.
	__u32 max_contexts;
	// Protection domains, and apart from them XRC domains.
	__u32 max_pd;
	// Regions and windows together.
	__u32 max_mr;
	// Completion queues.
	__u32 max_cq;
	// Entries in a completion queue.
	__u32 max_cqe;
	// Queue pairs, not counting the two for each port that the driver needs.
	__u32 max_qp;
	// Requests in a send or receive queue.
	__u32 max_qp_wr;
	// Scatter/gather entries in a request.
	__u32 max_sge;
	// Inline bytes in a request.
	__u32 max_inline_data;
	// Outstanding READs and atomics of a QP, in each direction.
	__u32 max_rd_atomic;
	// Shared receive queues.
	__u32 max_srq;
	// Requests in a shared receive queue.
	__u32 max_srq_wr;
	// Extents in a fast registration.
	__u32 max_fast_reg_extents;
	// Multicast groups.
	__u32 max_multicast_groups;
	// QPs attached to one group.
	__u32 max_multicast_qps;
	// Steering rules.
	__u32 max_flows;
	// Payload bytes in a large send.
	__u32 max_tso_size;
	// Header bytes in a large send.
	__u32 max_tso_header;
	// Bytes of device memory that the driver may offer. The device takes no part in it.
	__u32 max_device_memory;
	// Address handles of programs, which the driver counts.
	__u32 max_ah;
	// Must be zero.
	__u32 reserved;
};

// The reply to `Hello`. The first four bytes are valid even if the command fails.
struct vrdma_device_info {
	// The oldest version that the device speaks.
	__u16 min_version;
	// The newest version that the device speaks.
	__u16 max_version;
	// The version chosen: the newest that both speak.
	__u16 version;
	// The number of ports.
	__u8 ports;
	// Must be zero.
	__u8 reserved;
	// Goes into every later request. Never zero.
	__u32 session;
	// `PROFILE_*`.
	__u32 profile;
	// The node GUID, in network order.
	__u8 guid[8];
	// `CAP_*`.
	__u64 capabilities;
	// What the daemon calls this guest, padded with at least one NUL.
	__u8 name[32];
	// The limits. They come last, so that they can grow.
	struct vrdma_limits limits;
};

// Part of a context's doorbell area. The program fills in the first four words, `sequence` last,
// and waits until `seen` has that value. `Sync` has the device look at once.
struct vrdma_notice {
	// One more than in the last notice.
	__u32 sequence;
	// A `NoticeKind`.
	__u32 kind;
	// What it is about.
	__u32 number;
	// From `ReportPlace`, or zero.
	__u32 place;
	// Must be zero.
	__u8 reserved[48];
	// The device writes it.
	__u32 seen;
	// The driver's own. Nonzero while it has news for the device, which its `Sync` brings.
	__u32 unsettled;
	// Must be zero.
	__u8 reserved2[56];
};

// A context's doorbells. To ring doorbell `d`, store 1 to `queues[d]`, `groups[d / 64]` and
// `summary[d / 4096]` in that order; then, after a full barrier, read `sleep`.
struct vrdma_doorbell_area {
	// Odd while the device sleeps and must be notified, once for each value. The device writes it.
	__u32 sleep;
	// Must be zero.
	__u8 reserved[124];
	// Nonzero if one of 64 groups may have been rung.
	__u8 summary[VRDMA_DOORBELL_FANOUT];
	// Must be zero.
	__u8 reserved2[64];
	// For a context with `CONTEXT_SANITIZED`.
	struct vrdma_notice notice;
	// Must be zero.
	__u8 reserved3[3712];
	// Nonzero if one of 64 doorbells may have been rung.
	__u8 groups[VRDMA_DOORBELL_GROUPS];
	// Nonzero if the queue wants attention.
	__u8 queues[VRDMA_DOORBELLS];
};

// A word that the device sends back, for a driver that tests whether its locked instructions hold.
struct vrdma_echo {
	// Anything.
	__u64 value;
};

// What a QP is waiting for. It has one fault at a time.
struct vrdma_page_fault {
	// The region's key, or zero if the QP has no fault.
	__u32 key;
	// `PAGES_*`.
	__u32 flags;
	// The first byte that is missing, counted from the start of the region.
	__u64 offset;
	// How many bytes from there on the request covers.
	__u64 length;
};

// Lets a QP go on after its fault.
struct vrdma_end_fault {
	// The QP.
	__u32 qp;
	// 1 if the fault's first byte can't be had, which fails the request. With 0, it tries again.
	__u32 failed;
	// From `QueryFault`. The command has no effect if the QP has another by now.
	struct vrdma_page_fault fault;
};

// One event. The device fills each buffer of the event queue with as many as it has and as fit.
struct vrdma_event {
	// An `EventKind`. Drivers ignore kinds that they don't know.
	__u16 kind;
	// The `CauseCode` of a failure.
	__u16 cause;
	// The object's handle, or the port's number. The object may be gone by now.
	__u32 handle;
};

// A run of guest-physical memory, or a link to more of them.
struct vrdma_extent {
	// The first byte; in a link, the next `Extent` of the list.
	__u64 address;
	// The number of bytes; zero marks a link. A link must not lead to a link.
	__u64 length;
};

// The operands of a FLUSH.
struct vrdma_flush_operands {
	// The number of bytes.
	__u64 length;
	// `FLUSH_*`.
	__u8 placement;
	// 1 flushes the whole region, 0 the range.
	__u8 whole_region;
	// Must be zero.
	__u8 reserved[6];
};

// Ends the session.
struct vrdma_goodbye {
	// A `GoodbyeReason`.
	__u32 reason;
	// Must be zero.
	__u32 reserved;
};

// The driver's offer. Its layout is the same in every version.
struct vrdma_hello {
	// `MAGIC`.
	__u32 magic;
	// The oldest version that the driver speaks.
	__u16 min_version;
	// The newest version that the driver speaks.
	__u16 max_version;
};

// What `Address::dmac` holds on an InfiniBand port.
struct vrdma_infiniband_path {
	// The destination LID.
	__u16 dlid;
	// The P_Key of an alternate path, or of a request of QP 1.
	__u16 pkey_index;
	// The low bits of the source LID, and `PATH_GLOBAL`.
	__u8 source_path_bits;
	// Only kept for queries.
	__u8 static_rate;
};

// What the subnet manager has made of a port. The names and numbers are those of PortInfo.
struct vrdma_infiniband_port {
	// The GID table. An unused entry is zero.
	__u8 gids[VRDMA_GUID_TABLE_LEN][16];
	// The P_Key table.
	__u16 pkeys[VRDMA_PKEY_TABLE_LEN];
	// CapabilityMask.
	__u32 capabilities;
	// How often the link has gone down, so that the driver misses no short outage.
	__u32 link_downs;
	// How often a manager has asked the clients to register again.
	__u32 reregistrations;
	// LID.
	__u16 lid;
	// MasterSMLID.
	__u16 sm_lid;
	// P_KeyViolations.
	__u16 pkey_violations;
	// Q_KeyViolations.
	__u16 qkey_violations;
	// LMC.
	__u8 lmc;
	// MasterSMSL.
	__u8 sm_sl;
	// PortState.
	__u8 state;
	// PortPhysicalState.
	__u8 physical_state;
	// NeighborMTU.
	__u8 mtu;
	// SubnetTimeOut.
	__u8 subnet_timeout;
	// InitTypeReply.
	__u8 init_type_reply;
	// Zero.
	__u8 reserved;
};

// What `Completion::smac` holds if the completion's network is `Network::Infiniband`.
struct vrdma_infiniband_source {
	// The source LID.
	__u16 slid;
	// The entry of the port's P_Key table that the packet has matched.
	__u16 pkey_index;
	// The service level.
	__u8 sl;
	// The low bits of the destination LID.
	__u8 dlid_path_bits;
};

// Gives a part of such a region its memory, in place of what it had.
struct vrdma_map_pages {
	// The region.
	__u32 mr;
	// `PAGES_*`.
	__u32 flags;
	// Where the part starts in the region.
	__u64 offset;
	// Exactly its bytes.
	struct vrdma_extent_list extents;
};

// The attributes of a queue pair, named as in the InfiniBand specification.
struct vrdma_qp_attributes {
	// The primary path.
	struct vrdma_address address;
	// The alternate path, with its port.
	struct vrdma_address alt_address;
	// The Q_Key.
	__u32 qkey;
	// The next PSN expected.
	__u32 rq_psn;
	// The next PSN to send.
	__u32 sq_psn;
	// The peer's QP number.
	__u32 dest_qp_num;
	// The remote `ACCESS_*` rights of the peer.
	__u32 access;
	// The entry of the port's P_Key table.
	__u16 pkey_index;
	// A `QpState`.
	__u8 state;
	// The state that the caller takes the QP to be in.
	__u8 cur_state;
	// From 1 (256 bytes) to 5 (4096 bytes).
	__u8 path_mtu;
	// A `MigrationState`.
	__u8 migration_state;
	// 1 asks for `SqDrained` on the way to SQD.
	__u8 notify_drained;
	// In a reply: 1 while a message is still under way in SQD.
	__u8 sq_draining;
	// Outstanding READs and atomics as the requester.
	__u8 max_rd_atomic;
	// Outstanding READs and atomics as the responder.
	__u8 max_dest_rd_atomic;
	// The delay that an RNR NAK asks for, encoded.
	__u8 min_rnr_timer;
	// The port.
	__u8 port;
	// The ACK time-out is 4.096 us times two to this power; zero is for ever.
	__u8 timeout;
	// The same on the alternate path.
	__u8 alt_timeout;
	// Retries after a time-out.
	__u8 retry_count;
	// Retries after an RNR NAK; 7 is for ever.
	__u8 rnr_retry;
	// The same as `pkey_index` on the alternate path.
	__u16 alt_pkey_index;
	// Must be zero.
	__u16 reserved;
};

// Changes a queue pair. The device checks the transition and the mask; a failure changes nothing.
struct vrdma_modify_qp {
	// The queue pair.
	__u32 qp;
	// `ATTR_*`.
	__u32 mask;
	// The new values; those that the mask leaves out are ignored.
	struct vrdma_qp_attributes attributes;
};

// Attaches a UD QP to a multicast group, or detaches it.
struct vrdma_multicast {
	// The group.
	__u8 gid[16];
	// The queue pair.
	__u32 qp;
	// Must be zero.
	__u32 reserved;
};

// Names one object.
struct vrdma_object {
	// From `Created`.
	__u32 handle;
	// Must be zero.
	__u32 reserved;
};

// The reply to `MapPages` and `UnmapPages`.
struct vrdma_pages_changed {
	// How many bytes have other memory or other rights than before.
	__u64 bytes;
};

// A place in a program's source.
struct vrdma_place {
	// As people would write it, padded with zeros.
	__u8 text[VRDMA_PLACE_BYTES];
};

// The reply to `Ping`.
struct vrdma_pong {
	// The clock of completion timestamps: nanoseconds since 1970, never stepping.
	__u64 clock;
};

// What the device knows about a port.
struct vrdma_port_info {
	// The permanent MAC address.
	__u8 mac[6];
	// `LINK_LAYER_*`.
	__u8 link_layer;
	// `PROTOCOL_*`.
	__u8 protocols;
	// Entries in the GID table.
	__u16 gid_table_len;
	// 1 if the port's cable is plugged in.
	__u8 link_up;
	// Must be zero.
	__u8 reserved[5];
};

// Names one port.
struct vrdma_port_number {
	// The port.
	__u8 port;
	// Must be zero.
	__u8 reserved[7];
};

// A management datagram for a port's own agents, or their answer.
struct vrdma_process_mad {
	// The port.
	__u8 port;
	// In the reply: 1 if `mad` is an answer, 0 if the request is for the guest's own software.
	__u8 answered;
	// Must be zero.
	__u8 reserved[6];
	// The datagram.
	__u8 mad[VRDMA_MAD_BYTES];
};

// The program that has the request's context.
struct vrdma_program {
	// Its process ID.
	__u32 pid;
	// A `ProgramState`.
	__u8 state;
	// Its exit status, or the signal that killed it.
	__u8 status;
	// Must be zero.
	__u8 reserved[2];
	// Its name, padded with zeros.
	__u8 name[16];
};

// The part of a queue pair's buffer that the device writes.
struct vrdma_qp_control {
	// Nonzero in the error state, where posting a receive must ring the QP's doorbell.
	__u32 flushing;
};

// Starts an entry of a receive ring. `count` `Sge`s follow.
struct vrdma_recv_entry {
	// The entry's index with `STAMP_VALID`, written last.
	__u32 stamp;
	// The number of `Sge`s.
	__u16 count;
	// Must be zero.
	__u16 reserved;
	// Comes back in the completion.
	__u64 wr_id;
};

// One refusal. Fields that don't apply are zero.
struct vrdma_refusal {
	// The ID of the work request.
	__u64 wr_id;
	// What the program asked for.
	__u64 value;
	// The most that it may ask for.
	__u32 limit;
	// What `limit` would be with every `PROFILE_*` bit set.
	__u32 rounded_limit;
	// The number of the QP or the SRQ that was posted to.
	__u32 queue;
	// How many requests of the list or the batch came before this one.
	__u32 position;
	// The error number that the program got.
	__u16 error;
	// A `RefusedVerb`.
	__u8 verb;
	// A `RefusedField`.
	__u8 field;
	// Must be zero.
	__u32 reserved;
};

// Registers a region.
struct vrdma_reg_mr {
	// The protection domain.
	__u32 pd;
	// `ACCESS_*`.
	__u32 access;
	// The address by which requests name the first byte.
	__u64 iova;
	// Exactly the region's bytes; their sum is its length.
	struct vrdma_extent_list extents;
	// `MR_*`.
	__u32 flags;
	// Must be zero.
	__u32 reserved;
};

// Registers a region that has no memory yet.
struct vrdma_reg_odp_mr {
	// The protection domain.
	__u32 pd;
	// `ACCESS_*`.
	__u32 access;
	// The address by which requests name the first byte.
	__u64 iova;
	// The number of bytes. An implicit region has 2^64 - 1, from address zero on.
	__u64 length;
};

// The operands of a fast registration.
struct vrdma_reg_operands {
	// Exactly the region's bytes. The device reads the list when the request runs.
	struct vrdma_extent_list extents;
	// The address by which requests name the first byte.
	__u64 iova;
	// `ACCESS_*`.
	__u32 access;
	// Must be zero.
	__u32 reserved;
};

// A part of a region.
struct vrdma_region_range {
	// The region.
	__u32 mr;
	// Must be zero.
	__u32 reserved;
	// Where the part starts in the region.
	__u64 offset;
	// The number of bytes.
	__u64 length;
};

// Starts the device-writable part of a command. The body follows.
struct vrdma_reply_header {
	// Zero, or an error number as Linux on x86-64 has it (22 for `EINVAL`).
	__u16 error;
	// A `CauseCode` that says more about the error.
	__u16 cause;
	// Must be zero.
	__u32 reserved;
};

// A misuse that only the guest can see.
struct vrdma_reported_misuse {
	// That of the request concerned.
	__u64 wr_id;
	// The address of its buffer, or a count.
	__u64 value;
	// Its QP's number.
	__u32 qp_num;
	// From `ReportPlace`, or zero.
	__u32 place;
	// A `MisuseKind`.
	__u8 kind;
	// Must be zero.
	__u8 reserved[7];
};

// Starts the device-readable part of a command. The body follows.
struct vrdma_request_header {
	// A `Command`.
	__u16 command;
	// `REQUEST_*`.
	__u16 flags;
	// From `DeviceInfo`; zero in `Hello`.
	__u32 session;
	// The context that owns the objects named or made; zero where the command has none.
	__u32 context;
	// Must be zero.
	__u32 reserved;
};

// Changes a region that `RegMr` made.
struct vrdma_rereg_mr {
	// The region.
	__u32 mr;
	// `REREG_*`.
	__u32 mask;
	// The new values; those that the mask leaves out are ignored.
	struct vrdma_reg_mr region;
};

// Moves a queue to a new buffer. The device copies the control block and the pending entries,
// which keep their indices. The guest must leave both buffers alone until the reply.
struct vrdma_resize_queue {
	// The queue.
	__u32 handle;
	// The new capacity; no less than what is pending.
	__u32 capacity;
	// The new memory, with the old stride.
	struct vrdma_queue_buffer buffer;
};

// The operands of an atomic.
struct vrdma_rxe_atomic {
	// Where it acts.
	__u64 remote_address;
	// What to compare with, or what to add.
	__u64 compare_add;
	// What to store if the comparison holds.
	__u64 swap;
	// The key for `remote_address`.
	__u32 rkey;
	// Unused.
	__u32 reserved;
};

// The operands of a bind, for a window of either type.
struct vrdma_rxe_bind {
	// The window's first byte, as the region names it.
	__u64 address;
	// The number of bytes.
	__u64 length;
	// The region's key.
	__u32 lkey;
	// Any key of the window.
	__u32 window;
	// The window's new key.
	__u32 rkey;
	// The remote `ACCESS_*` rights, and `ACCESS_ZERO_BASED`.
	__u32 access;
};

// An entry of a completion ring, which the provider hands out as a `struct ibv_wc`.
struct vrdma_rxe_completion {
	// From the request.
	__u64 wr_id;
	// A `WcStatus`.
	__u32 status;
	// A `WcOpcode`.
	__u32 opcode;
	// The `CauseCode` of a failure.
	__u32 cause;
	// The length of the message, with any network header.
	__u32 byte_len;
	// See `WC_WITH_IMM` and `WC_WITH_INV`.
	__u32 immediate;
	// The local QP.
	__u32 qp_num;
	// The QP that sent what was received.
	__u32 src_qp;
	// `WC_*`.
	__u32 flags;
	// As in `InfinibandSource`; zero on Ethernet.
	__u16 pkey_index;
	// Likewise.
	__u16 slid;
	// The service level; on Ethernet, a received datagram's `Network`.
	__u8 sl;
	// As in `InfinibandSource`; zero on Ethernet.
	__u8 dlid_path_bits;
	// The QP's port.
	__u8 port;
	// Zero.
	__u8 reserved3;
};

// Ends a request. `count` `Sge`s follow, or `length` bytes of inline data.
struct vrdma_rxe_data {
	// The bytes of inline data, or of a FLUSH.
	__u32 length;
	// Unused.
	__u32 reserved[2];
	// The number of `Sge`s. A send with none and a `length` is inline, whatever its flags.
	__u32 count;
	// Unused.
	__u32 reserved2[2];
};

// The destination of a datagram. The provider fills in the address if its handle has the number zero.
struct vrdma_rxe_datagram {
	// The destination QP.
	__u32 remote_number;
	// The Q_Key; with the top bit set, the QP's own is used.
	__u32 qkey;
	// Unused.
	__u32 reserved;
	// Zero, or on an InfiniBand port the whole address: see `RXE_AH_LID`.
	__u32 ah_number;
	// Unused.
	__u8 reserved1[16];
	// The source port.
	__u8 port;
	// Unused.
	__u8 reserved2;
	// The destination MAC address, as the provider resolved it.
	__u8 dmac[6];
	// The destination GID.
	__u8 dgid[16];
	// The flow label, of which the low 20 bits count.
	__u32 flow_label;
	// The source GID's entry in the port's table.
	__u8 sgid_index;
	// The hop limit.
	__u8 hop_limit;
	// The traffic class.
	__u8 traffic_class;
	// Unused.
	__u8 reserved3;
};

// The operands of a FLUSH. Its length is `RxeData::length`.
struct vrdma_rxe_flush {
	// Where it acts.
	__u64 remote_address;
	// Unused.
	__u32 reserved;
	// The key for `remote_address`.
	__u32 rkey;
	// `FLUSH_*`.
	__u8 placement;
	// 1 flushes the whole region, 0 the range.
	__u8 whole_region;
	// Unused.
	__u8 reserved2[6];
};

// Precedes a ring's first entry. `arm` and `produced` lie in what the provider takes for padding.
struct vrdma_rxe_header {
	// The logarithm of the stride, for the provider.
	__u32 log2_stride;
	// `entries - 1`, for the provider.
	__u32 index_mask;
	// Unused.
	__u8 reserved[56];
	// Of a CQ: as `CqControl::arm`, with an index that counts as `produced` does.
	__u64 arm;
	// Unused.
	__u8 reserved2[56];
	// The slot that the producer fills next.
	__u32 producer;
	// Of a CQ: `producer` before it was masked. The device writes this one first.
	__u32 produced;
	// Unused.
	__u8 reserved3[120];
	// Of a CQ: the slot that the program reads next. Of another ring: the device adds one for each
	// slot that it frees, so a start at `capacity + 1` makes the ring full at that capacity.
	__u32 consumer;
	// Unused.
	__u8 reserved4[124];
};

// The operands of a WRITE, a READ or an ATOMIC WRITE.
struct vrdma_rxe_rdma {
	// Where it acts.
	__u64 remote_address;
	// The key for that.
	__u32 rkey;
	// Unused.
	__u32 reserved;
};

// Starts an entry of a receive ring.
struct vrdma_rxe_recv_entry {
	// Comes back in the completion.
	__u64 wr_id;
	// Unused.
	__u64 reserved;
	// What follows.
	struct vrdma_rxe_data data;
};

// Starts an entry of a send ring.
struct vrdma_rxe_send_entry {
	// Comes back in the completion.
	__u64 wr_id;
	// Unused.
	__u32 reserved;
	// A `WrOpcode`.
	__u32 opcode;
	// `SEND_*`.
	__u32 flags;
	// Immediate data, or the key to invalidate.
	__u32 immediate;
	// Starts with an `RxeDatagram`, `RxeRdma`, `RxeAtomic`, `RxeFlush` or `RxeBind`.
	__u8 operands[64];
	// Unused.
	__u8 reserved2[96];
	// What follows.
	struct vrdma_rxe_data data;
};

// Starts an entry of a send ring. After it come, each only where it applies:
// 1. an `Address`, on `Ud`, `Smi` and `Gsi` QPs;
// 2. the opcode's operands, or the header of a large send padded to a multiple of 16 bytes;
// 3. `count` `Sge`s, or `count` bytes of inline data.
//
// Fields that the opcode and the transport have no use for are ignored.
struct vrdma_send_entry {
	// The entry's index with `STAMP_VALID`, written last.
	__u32 stamp;
	// A `WrOpcode`.
	__u8 opcode;
	// `SEND_*`.
	__u8 flags;
	// The number of `Sge`s or inline bytes.
	__u16 count;
	// Comes back in the completion.
	__u64 wr_id;
	// Where a WRITE, READ, atomic or FLUSH acts.
	__u64 remote_address;
	// The key for `remote_address`, or the key that a local operation acts on.
	__u32 rkey;
	// Immediate data, which passes unchanged; or the key that the peer invalidates.
	__u32 immediate;
	// A datagram's destination QP, or the SRQ that an XRC request goes to.
	__u32 remote_number;
	// A datagram's Q_Key; with the top bit set, the QP's own is used.
	__u32 qkey;
	// The most payload in each piece of a large send.
	__u16 mss;
	// The bytes of header in a large send.
	__u16 header_length;
	// Must be zero.
	__u32 reserved;
};

// Mirrors one entry of a port's GID table.
struct vrdma_set_gid {
	// The GID.
	__u8 gid[16];
	// The port.
	__u8 port;
	// One `PROTOCOL_*`, or zero to delete the entry.
	__u8 protocol;
	// The entry.
	__u16 index;
	// The VLAN ID of the GID's interface, or `NO_VLAN`.
	__u16 vlan;
	// The MAC address of the GID's interface.
	__u8 mac[6];
	// Must be zero.
	__u32 reserved;
};

// What the guest decides about an InfiniBand port. A session starts with every port down.
struct vrdma_set_infiniband {
	// The port.
	__u8 port;
	// 1 lets the link train.
	__u8 up;
	// Must be zero.
	__u16 reserved;
	// The bits of PortInfo's CapabilityMask that stand for the guest's software, such as IsSM.
	__u32 capabilities;
	// The NodeDescription.
	__u8 description[64];
};

// Mirrors the state of a port's network interface. A session starts with every port down.
struct vrdma_set_port {
	// The port.
	__u8 port;
	// `PORT_*`.
	__u8 flags;
	// The current MAC address.
	__u8 mac[6];
	// The largest Ethernet payload.
	__u32 mtu;
	// The active RDMA MTU, from 1 (256 bytes) to 5 (4096 bytes).
	__u8 rdma_mtu;
	// Must be zero.
	__u8 reserved[3];
};

// A piece of a registered region.
struct vrdma_sge {
	// The first byte, as the region names it.
	__u64 address;
	// The number of bytes. An empty entry is skipped, whatever its key.
	__u32 length;
	// The region's key.
	__u32 lkey;
};

// The part of a shared receive queue's buffer that the device writes.
struct vrdma_srq_control {
	// The index of the next request that the device will take. Earlier slots are free.
	__u32 consumer;
};

// The state of a shared receive queue.
struct vrdma_srq_info {
	// As created or resized.
	__u32 capacity;
	// The armed limit, or zero.
	__u32 limit;
};

// One row of the opcode table.
struct vrdma_opcode_info {
	// The `CAP_*` that the device must have, or zero.
	__u64 capability;
	// A bit for each `QpType` that allows the opcode.
	__u32 transports;
	// The size of the operands. The header of a large send is not counted.
	__u16 operand_bytes;
	// The `WcOpcode` of the requester's completion.
	__u8 completes_as;
	// The entry ends in `Sge`s or inline data.
	__u8 has_data;
};

// One more than the greatest `WrOpcode`.
#define VRDMA_OPCODES 33

// A bit for each `WrOpcode` that allows `SEND_INLINE`.
#define VRDMA_INLINE_OPCODES 0x10000c38fULL

// A bit for each `QpType` whose send entries hold an `Address`.
#define VRDMA_DATAGRAM_QP_TYPES 0x13U

// `opcode` is below `OPCODES`. No transport allows a number that is not a `WrOpcode`.
static inline const struct vrdma_opcode_info *vrdma_opcode_info(__u32 opcode)
{
	static const struct vrdma_opcode_info table[VRDMA_OPCODES] = {
		[VRDMA_WR_OPCODE_RDMA_WRITE] = { 0x0, 0x20c, 0, VRDMA_WC_OPCODE_RDMA_WRITE, 1 },
		[VRDMA_WR_OPCODE_RDMA_WRITE_WITH_IMM] = { 0x0, 0x20c, 0, VRDMA_WC_OPCODE_RDMA_WRITE, 1 },
		[VRDMA_WR_OPCODE_SEND] = { 0x0, 0x31f, 0, VRDMA_WC_OPCODE_SEND, 1 },
		[VRDMA_WR_OPCODE_SEND_WITH_IMM] = { 0x0, 0x21e, 0, VRDMA_WC_OPCODE_SEND, 1 },
		[VRDMA_WR_OPCODE_RDMA_READ] = { 0x0, 0x204, 0, VRDMA_WC_OPCODE_RDMA_READ, 1 },
		[VRDMA_WR_OPCODE_ATOMIC_CMP_AND_SWP] = { 0x8, 0x204, 16, VRDMA_WC_OPCODE_COMP_SWAP, 1 },
		[VRDMA_WR_OPCODE_ATOMIC_FETCH_AND_ADD] = { 0x8, 0x204, 16, VRDMA_WC_OPCODE_FETCH_ADD, 1 },
		[VRDMA_WR_OPCODE_LOCAL_INV] = { 0x0, 0x20c, 0, VRDMA_WC_OPCODE_LOCAL_INV, 0 },
		[VRDMA_WR_OPCODE_BIND_MW] = { 0x40, 0x20c, 32, VRDMA_WC_OPCODE_BIND_MW, 0 },
		[VRDMA_WR_OPCODE_SEND_WITH_INV] = { 0x0, 0x20c, 0, VRDMA_WC_OPCODE_SEND, 1 },
		[VRDMA_WR_OPCODE_TSO] = { 0x1000, 0x11c, 0, VRDMA_WC_OPCODE_TSO, 1 },
		[VRDMA_WR_OPCODE_FLUSH] = { 0x10, 0x204, 16, VRDMA_WC_OPCODE_FLUSH, 0 },
		[VRDMA_WR_OPCODE_ATOMIC_WRITE] = { 0x20, 0x204, 0, VRDMA_WC_OPCODE_ATOMIC_WRITE, 1 },
		[VRDMA_WR_OPCODE_REG_MR] = { 0x80, 0x20c, 32, VRDMA_WC_OPCODE_REG_MR, 0 },
	};

	return &table[opcode];
}

// The `CAP_*` that a program needs to make such a QP, or zero.
static inline __u64 vrdma_qp_type_capability(__u32 qp_type)
{
	switch (qp_type) {
	case VRDMA_QP_TYPE_SMI:
		return 0x0;
	case VRDMA_QP_TYPE_GSI:
		return 0x0;
	case VRDMA_QP_TYPE_RC:
		return 0x0;
	case VRDMA_QP_TYPE_UC:
		return 0x1;
	case VRDMA_QP_TYPE_UD:
		return 0x0;
	case VRDMA_QP_TYPE_RAW_PACKET:
		return 0x800;
	case VRDMA_QP_TYPE_XRC_INI:
		return 0x4;
	case VRDMA_QP_TYPE_XRC_TGT:
		return 0x4;
	}
	return 0;
}

// A bit for each `WrOpcode` that a device with these `CAP_*` takes on this type of QP.
static inline __u64 vrdma_allowed_opcodes(__u32 qp_type, __u64 capabilities)
{
	__u64 opcodes = 0;
	__u32 opcode;

	for (opcode = 0; qp_type < 32 && opcode < VRDMA_OPCODES; opcode++) {
		const struct vrdma_opcode_info *info = vrdma_opcode_info(opcode);

		if ((info->transports >> qp_type & 1) && !(info->capability & ~capabilities))
			opcodes |= 1ULL << opcode;
	}
	return opcodes;
}

// The size of the longest entry of a send ring. `qp_type` is a `QpType`.
static inline __u32 vrdma_send_entry_size(__u32 qp_type, __u64 capabilities, __u32 max_sge,
					  __u32 max_inline_data, __u32 max_tso_header)
{
	__u64 opcodes = vrdma_allowed_opcodes(qp_type, capabilities);
	__u32 opcode, longest = 0;

	for (opcode = 0; opcode < VRDMA_OPCODES; opcode++) {
		const struct vrdma_opcode_info *info = vrdma_opcode_info(opcode);
		__u32 body = max_sge * sizeof(struct vrdma_sge);

		if ((VRDMA_INLINE_OPCODES >> opcode & 1) && body < max_inline_data)
			body = max_inline_data;
		if (opcode == VRDMA_WR_OPCODE_ATOMIC_WRITE && body < VRDMA_ATOMIC_WRITE_BYTES)
			body = VRDMA_ATOMIC_WRITE_BYTES;
		if (opcode == VRDMA_WR_OPCODE_TSO)
			body += (max_tso_header + VRDMA_TSO_HEADER_ALIGNMENT - 1) &
				-VRDMA_TSO_HEADER_ALIGNMENT;
		body = info->operand_bytes + (info->has_data ? body : 0);
		if ((opcodes >> opcode & 1) && longest < body)
			longest = body;
	}
	if (VRDMA_DATAGRAM_QP_TYPES >> qp_type & 1)
		longest += sizeof(struct vrdma_address);
	return sizeof(struct vrdma_send_entry) + longest;
}

// The size of the longest entry of a receive ring.
static inline __u32 vrdma_recv_entry_size(__u32 max_sge)
{
	return sizeof(struct vrdma_recv_entry) + max_sge * sizeof(struct vrdma_sge);
}

#endif  /* VRDMA_ABI_H */
