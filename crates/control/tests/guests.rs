//! Which rules and filters are refused because nothing could ever match them.

#![allow(clippy::unwrap_used, reason = "helpers fail their test by panicking")]

use vrdma_abi::{CAP_ATOMIC, CAP_SRQ, CAP_TSO, CAP_UC};
use vrdma_control::{Device, Guests, SubnetManager};

/// `a` has two ports, the first on InfiniBand. `b` has one, on the fabric of the second, and lacks some capabilities;
/// but `b.1` is like `a`.
fn guests() -> Guests {
    let full = Device {
        has_packets: false,
        fabrics: vec!["front".into(), "back".into()],
        capabilities: u64::MAX,
        max_message_size: 1 << 31,
        managers: vec![(1, SubnetManager::Builtin)],
    };
    let small = Device {
        has_packets: false,
        fabrics: vec!["back".into()],
        capabilities: !(CAP_ATOMIC | CAP_SRQ | CAP_TSO | CAP_UC),
        max_message_size: 100,
        managers: Vec::new(),
    };
    let mut guests = Guests::default();
    guests.add_socket("a", full.clone());
    guests.add_socket("b", small);
    guests.add_slot("b", 1, full);
    guests
}

/// Each line of `table` is an input, and after ` | ` a part of its refusal, or `ok`.
fn check(table: &str, check: impl Fn(&str) -> Result<(), vrdma_control::SyntaxError>) {
    for line in table.trim().lines() {
        let (input, expected) = line.trim().split_once(" | ").unwrap();
        match check(input) {
            Ok(()) => assert_eq!(expected, "ok", "{input}"),
            Err(error) => assert!(error.to_string().contains(expected), "{input}: {error}"),
        }
    }
}

#[test]
fn a_rule_that_can_never_fire_is_refused_with_the_reason() {
    let table = "
        op=read,action=rnr | `action=rnr` needs an `op` among send, write, and a `transport` among rc, xrc
        op=write,action=rnr | ok
        op=atomic,size=16..,delay=1s | has that `size`
        op=atomic,size=..4,delay=1s | has that `size`
        op=atomic,size=8,delay=1s | ok
        op=bind,size=1..,delay=1s | has that `size`
        size=..64,action=corrupt,byte=64 | at most 64 bytes
        transport=ud,status=remote-access | `status=remote-access` needs
        transport=uc,status=retry-exceeded | among rc, xrc
        transport=rc,action=duplicate | among send, mad, frame, and a `transport` among ud, raw
        op=bind,action=drop | `action=drop` needs
        op=bind,status=mw-bind | ok
        op=bind,peer=b,delay=1s | no `peer`
        op=atomic,transport=ud,delay=1s | `transport=ud` has no `op=atomic`
        op=mad,transport=rc,delay=1s | `transport=rc` has no `op=mad`
        op=recv,transport=ud,status=general | among rc, uc, xrc
        transport=raw,action=drop | leaves `op=frame` alone
        op=frame,qp=17,action=drop | ok
        qp=1,action=drop | leaves `op=mad` alone
        qp=1,op=mad,action=drop | ok
        qp=1,op=send,action=drop | `qp=1`
        qp=16,op=mad,action=drop | `qp=16`
        qp=15,action=drop | numbered from 16
        qp=0xffffff,action=drop | numbered from 16
        port=3,action=drop | no guest has a port 3
        port=2,action=drop | ok
        guest=a,op=sa,delay=1s | ok
        guest=b,op=sa,action=drop | needs an InfiniBand port
        guest=a,port=1,action=lid-change | ok
        guest=a,port=2,action=lid-change | under the built-in subnet manager
        guest=b,action=sm-restart | under the built-in subnet manager
        guest=b,port=2,action=link-down | b has no port 2
        guest=b.1,port=2,action=link-down | ok
        guest=a,port=1,peer=b,action=drop | different fabrics
        guest=a,peer=b,action=partition | ok
        guest=a,peer=a,action=partition | needs two guests
        guest=b.2,op=atomic,action=drop | `disable`
        guest=b,transport=uc,action=drop | `disable`
        guest=a,peer=b,transport=uc,op=recv,status=general | `disable`
        peer=b,op=atomic,action=drop | ok
        op=atomic,action=corrupt,byte=7 | ok
        op=atomic,action=corrupt,byte=8 | at most 8 bytes
        op=flush,action=corrupt | `action=corrupt` needs
        guest=b,op=write,action=corrupt,byte=100 | at most 100 bytes
        guest=b,transport=ud,action=corrupt,byte=4096 | at most 4096 bytes
        verb=alloc_mr,errno=ENOMEM | add `caller=kernel`
        verb=alloc_mr,caller=kernel,errno=ENOMEM | ok
        verb=alloc_mw,caller=kernel,errno=ENOMEM | only programs
        guest=b,verb=modify_srq,errno=ENOMEM | turns modify_srq off
        verb=modify_srq,errno=ENOMEM | ok";
    check(table, |rule| guests().check_rule(&rule.parse().unwrap()));
}

#[test]
fn a_lab_has_only_its_own_guests() {
    let table = "
        guest=g0,action=drop | ok
        guest=g0.1,action=drop | expected one of g0
        port=2,action=drop | no guest has a port 2
        guest=g0,action=partition | needs two guests";
    let lab = Guests::exactly(&["g0"], 1, false);
    check(table, |rule| lab.check_rule(&rule.parse().unwrap()));
}

#[test]
fn a_filter_that_can_match_nothing_is_refused_with_the_reason() {
    let table = "
        op=invalidate | sends no packet
        op=read,transport=uc | has no `op=read`
        port=3 | no guest has a port 3
        qp=2 | `qp=2`
        qp=1 | ok
        transport=raw | ok
        guest=b,op=atomic | ok
        guest=b,peer=b.2,op=atomic | `disable`";
    check(table, |text| guests().check_filter(&text.parse().unwrap()));
}
