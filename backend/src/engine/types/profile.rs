//! The table of profiles. `docs/profiles.md` has the same rows, for users.
//!
//! The evidence is in rdma-core's `providers/mlx5` and in Linux's `drivers/infiniband/hw/mlx5`.

use vrdma_abi::{self as abi, Limits};
use vrdma_control::Profile;

macro_rules! table {
    ($($(#[$evidence:meta])* $row:ident: $type:ty = [$connectx:expr, $strict:expr];)*) => {
        /// One column of the table.
        pub struct Behavior {
            $($(#[$evidence])* pub $row: $type,)*
        }
        const CONNECTX: Behavior = Behavior { $($row: $connectx,)* };
        const STRICT: Behavior = Behavior { $($row: $strict,)* };
    };
}

// Each row is [connectx, strict].
table! {
    /// `mlx5_calc_sq_size`, `mlx5_calc_rq_size`, `mlx5_alloc_srq_buf` and `create_cq`.
    round_queues: bool = [true, false];
    /// `mlx5_calc_sq_size` reports what is left of a request as `max_inline_data`.
    spare_inline: bool = [true, false];
    /// `_mlx5_post_send`, `set_data_inl_seg` and `mlx5_post_recv`.
    post_enomem: bool = [true, false];
    /// `mlx5_qp_fill_wr_pfns` goes by the type of the QP. `ibv_wr_post(3)` asks for the flags.
    any_send_op: bool = [true, false];
    /// `mlx5_arm_cq` hands over the consumer's index. `ibv_req_notify_cq(3)` promises an event only
    /// for a completion that is added later.
    arm_unpolled: bool = [true, false];
    /// `mlx5_query_rt_values`.
    clock_in_nsec: bool = [true, false];
    /// `__mlx5_ib_modify_qp` stores timers, retry counts and `dest_qp_num` in fields as wide as the
    /// specification's without a check, and reads only the access flags that it knows.
    drop_excess_bits: bool = [true, false];
    /// The same function stores the logarithm of `max_rd_atomic` and of `max_dest_rd_atomic`,
    /// rounded up, which for 0 is that of 1. `set_qpc_atomic_flags` makes a responder's 0 mean none.
    round_rd_atomic: bool = [true, false];
    /// `set_umr_mkey_seg` takes the low 8 bits of a bind's key, and the rest from the window.
    bind_takes_tag: bool = [true, false];
    /// `set_data_ptr_seg_atomic` gives an atomic's SGE a length of 8, whatever it had.
    atomic_sge_is_8: bool = [true, false];
    /// The code of the shortest ACK time-out: 268 ms. This is in the firmware, so the evidence is
    /// the timings that users of ConnectX-5 and 6 have published.
    min_ack_timeout: u8 = [16, 1];
    /// A requester sends again long before its time-out, and doesn't count that as a retry. The
    /// evidence is the counter `roce_adp_retrans` in `counters.c`.
    adaptive_retransmission: bool = [true, false];
    /// `mlx5_calc_send_wqe`: a request has 1024 bytes, of which RC needs 196.
    max_inline_data: u32 = [super::DEFAULT_LIMITS.max_inline_data, 512];
    /// `mlx5_ib_query_device`.
    max_ah: u32 = [super::DEFAULT_LIMITS.max_ah, 65_536];
    /// Users report hosts with more than 4,000.
    max_contexts: u32 = [super::DEFAULT_LIMITS.max_contexts, 1024];
}

impl Behavior {
    #[inline]
    pub fn of(profile: Profile) -> &'static Self {
        match profile {
            Profile::ConnectX => &CONNECTX,
            Profile::Strict => &STRICT,
        }
    }

    /// The rows that the guest carries out, as `PROFILE_*`.
    pub fn guest_bits(&self) -> u32 {
        let rows = [
            (self.round_queues, abi::PROFILE_ROUND_QUEUES),
            (self.spare_inline, abi::PROFILE_SPARE_INLINE),
            (self.post_enomem, abi::PROFILE_POST_ENOMEM),
            (self.any_send_op, abi::PROFILE_ANY_SEND_OP),
            (self.arm_unpolled, abi::PROFILE_ARM_UNPOLLED),
            (self.clock_in_nsec, abi::PROFILE_CLOCK_IN_NSEC),
        ];
        rows.iter().filter(|row| row.0).map(|row| row.1).sum()
    }

    /// Lowers the limits that are above this profile's.
    pub fn restrict(&self, limits: Limits) -> Limits {
        Limits {
            max_inline_data: limits.max_inline_data.min(self.max_inline_data),
            max_ah: limits.max_ah.min(self.max_ah),
            max_contexts: limits.max_contexts.min(self.max_contexts),
            ..limits
        }
    }

    /// The code of the time-out that a QP's `timeout` gives. Zero stays "for ever".
    pub fn ack_timeout(&self, code: u8) -> u8 {
        match code {
            0 => 0,
            _ => code.max(self.min_ack_timeout),
        }
    }
}
