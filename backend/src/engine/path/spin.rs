//! Watches a ring that has just run dry for about a microsecond. A program that posts as soon as it
//! has a completion is then served without the detour through the doorbells and the locks. Where that
//! didn't pay, it is seldom tried.

use vrdma_abi::QpState;

use super::sender::Sender;
use crate::engine::objects::Qp;
use crate::engine::queue::WorkRing;

/// How often the device looks at the ring, and what each look takes from the budget.
const LOOKS: u32 = 48;
const LOOK_COST: u32 = 128;
/// After a spin in vain, how often the QP must go idle before the next.
const BACKOFF: u8 = 16;

/// Says whether more came.
#[inline(always)]
pub fn for_more(sender: &mut Sender) -> bool {
    let worthwhile = sender.turn.advanced && !sender.hca.schedule.has_ready();
    let qp = &mut sender.hca.objects.qps[sender.handle];
    let (Some(send), QpState::Rts, true) = (&mut qp.send, qp.state, worthwhile) else {
        return false;
    };
    if send.spin_backoff > 0 || sender.turn.budget == 0 {
        return false;
    }
    for looks in 1..=LOOKS {
        if send.ring.holds_more_than(sender.turn.ram, 0) {
            sender.turn.spend(looks * LOOK_COST);
            return true;
        }
        std::hint::spin_loop();
    }
    send.spin_backoff = BACKOFF;
    sender.turn.spend(LOOKS * LOOK_COST);
    false
}

/// Brings the QP's next spin closer.
#[inline]
pub fn count_idle(qp: &mut Qp) {
    if let Some(send) = &mut qp.send {
        send.spin_backoff = send.spin_backoff.saturating_sub(1);
    }
}
