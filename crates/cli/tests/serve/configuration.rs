//! The configuration file.

use std::fs;

use vrdma_backend::engine::{ALL_CAPABILITIES, DEFAULT_LIMITS};
use vrdma_frontend::abi::{
    CAP_ATOMIC, CAP_SRQ, CAP_TSO, CAP_XRC, CauseCode, Limits, PROTOCOL_ROCE_V1, PROTOCOL_ROCE_V2,
    QpType, WcStatus,
};
use vrdma_frontend::{Endpoint, Guest};

use crate::daemon::{Daemon, Folder, assert_mentions};
use crate::traffic::{Pair, failure, refusal};

const BOTH: u8 = PROTOCOL_ROCE_V1 | PROTOCOL_ROCE_V2;

/// The manual's example.
fn example() -> &'static str {
    let manual = include_str!("../../../../docs/configuration.md");
    let (_, rest) = manual.split_once("```toml\n").unwrap();
    rest.split_once("```").unwrap().0
}

fn protocols(guest: &Guest) -> Vec<u8> {
    let ports = 1..=guest.info().ports;
    ports
        .map(|port| guest.port(port).unwrap().info.protocols)
        .collect()
}

#[test]
fn the_manuals_example_reads_the_same_however_it_was_saved() {
    let windows = format!("\u{feff}{}", example().replace('\n', "\r\n"));
    let utf16 = |text: &str, unit: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(unit).collect();
    let files: [Vec<u8>; 5] = [
        example().into(),
        windows.clone().into(),
        utf16(&windows, u16::to_le_bytes),
        utf16(&windows, u16::to_be_bytes),
        example().replace('\n', "\r").into(),
    ];
    for bytes in files {
        let folder = Folder::new();
        fs::create_dir(folder.path("etc")).unwrap();
        fs::write(folder.path("etc/vrdma.toml"), bytes).unwrap();
        let daemon = folder.serve("--config etc/vrdma.toml");

        let big = daemon.guest_on("etc/big.sock");
        let mut limits = Limits {
            max_qp: 4096,
            ..DEFAULT_LIMITS
        };
        assert_eq!(protocols(&big), [BOTH, PROTOCOL_ROCE_V2]);
        assert_eq!(big.info().limits, limits);
        assert_eq!(big.info().capabilities, ALL_CAPABILITIES & !CAP_TSO);

        let small = daemon.guest_on("etc/small.sock");
        (limits.max_sge, limits.max_inline_data) = (4, 0);
        let missing = CAP_TSO | CAP_ATOMIC | CAP_XRC;
        assert_eq!(protocols(&small), [BOTH]);
        assert_eq!(small.info().limits, limits);
        assert_eq!(small.info().capabilities, ALL_CAPABILITIES & !missing);
    }
}

#[test]
fn a_slots_section_refines_its_sockets() {
    let daemon = Daemon::configured(
        "limits.max_pd = 10\n\
         guest.g.limits = { max_cq = 20, max_mr = 30 }\n\
         guest.'g.0'.limits.max_cq = 25\n\
         guest.'g.1'.limits.max_mr = 40",
    );
    let limits = [(); 3]
        .map(|()| daemon.guest())
        .map(|guest| guest.info().limits);
    assert_eq!(
        limits.map(|limits| (limits.max_pd, limits.max_cq, limits.max_mr)),
        [(10, 25, 30), (10, 20, 40), (10, 20, 30)]
    );
}

#[test]
fn flags_add_to_the_file_and_win_over_it() {
    let folder = Folder::new();
    let text = "sockets = ['f.sock']\nports = 2\n[[port]]\nroce = ['v1']";
    fs::write(folder.path("c.toml"), text).unwrap();
    let daemon =
        folder.serve("--config c.toml --socket-path g.sock --socket-path f.sock --ports 3");
    for socket in ["f.sock", "g.sock"] {
        assert_eq!(
            protocols(&daemon.guest_on(socket)),
            [PROTOCOL_ROCE_V1, BOTH, BOTH]
        );
    }
}

#[test]
fn ports_on_different_fabrics_cannot_reach_each_other() {
    let daemon = Daemon::configured("[[guest.'g.2'.port]]\nfabric = 'island'");
    let [first, second, islander] = [(); 3].map(|()| daemon.guest());
    Pair::between(&first, &second).verify();
    Pair::between(&islander, &islander).verify();
    assert_eq!(
        failure(Pair::between(&first, &islander).write()),
        (WcStatus::RetryExcErr, CauseCode::NoRoute)
    );
}

#[test]
fn a_capability_that_is_turned_off_is_refused_with_those_that_need_it() {
    let daemon = Daemon::configured("disable = ['uc', 'srq']");
    let guest = daemon.guest();
    let context = guest.open().unwrap();
    let unsupported = (libc::EOPNOTSUPP, CauseCode::Unsupported);
    assert_eq!(guest.info().capabilities & (CAP_SRQ | CAP_XRC), 0);
    assert_eq!(refusal(Endpoint::new(&context, QpType::Uc)), unsupported);
    assert_eq!(
        refusal(context.alloc_pd().unwrap().create_srq(4, 1)),
        unsupported
    );
    assert_eq!(refusal(context.alloc_xrcd()), unsupported);
}

#[test]
fn a_mistake_is_refused_with_its_line_and_the_choices() {
    let five_ports = "[[port]]\n".repeat(5);
    let cases: &[(&str, usize, &[&str])] = &[
        (
            "\nsocket = 'a'",
            2,
            &["unknown key `socket`", "`sockets`", "`limits`"],
        ),
        ("sockets = 'a'", 1, &["expected a [list]"]),
        ("novel = 1\nformat = 2", 2, &["format = 1", "newer vrdma"]),
        ("format = '1'", 1, &["format = 1", "without quotes"]),
        ("\nports =\u{a0}1", 2, &["U+00A0", "plain space"]),
        ("ports = 5", 1, &["`ports` is 5", "from 1 to 4"]),
        ("ports = 'two'", 1, &["`ports` is", "from 1 to 4"]),
        ("workers = -1", 1, &["`workers` is -1", "from 1 to 256"]),
        (
            "ports = 1\n[[port]]\n[[port]]",
            3,
            &["port 2", "raise `ports`"],
        ),
        (&five_ports, 5, &["at most 4 ports"]),
        ("[port]\nfabric = 'a'", 1, &["[[sections]]"]),
        (
            "[[port]]\nfabrik = 'a'",
            2,
            &["`fabrik`", "`fabric`", "`roce`"],
        ),
        ("[[port]]\nfabric = 'a '", 2, &["`fabric`", "no space"]),
        (
            "[[port]]\nroce = [\n'v1',\n'v3']",
            4,
            &["`v3`", "`v1`, `v2`"],
        ),
        ("link_layer = 'iwarp'", 1, &["`iwarp`", "infiniband"]),
        ("sm = 'opensm'", 1, &["`opensm`", "builtin", "external"]),
        (
            "switch_ports = 255",
            1,
            &["`switch_ports` is 255", "to 254"],
        ),
        (
            "[fabric.default]\nlmc = 8",
            2,
            &["`lmc` is 8", "from 0 to 7"],
        ),
        (
            "[[fabric.default.partition]]\npkey = 0x8000",
            2,
            &["`pkey`", "invalid"],
        ),
        (
            "[[fabric.default.partition]]\npkey = 1\n[[fabric.default.partition]]\npkey = 0x8001",
            4,
            &["a section already"],
        ),
        (
            "[[fabric.default.partition]]\npkey = 1\nfull = ['g:5']",
            3,
            &["GUEST:PORT"],
        ),
        (
            "link_layer = 'infiniband'\n[[fabric.default.partition]]\npkey = 1\nfull = ['nobody']",
            4,
            &["nobody"],
        ),
        (
            "link_layer = 'infiniband'\n[fabric.defualt]\nlmc = 1",
            2,
            &["defualt"],
        ),
        ("[[port]]\nroce = []", 2, &["empty", "`v1`"]),
        (
            "disable = ['xrd']",
            1,
            &["capability `xrd`", "`xrc`", "`tso`"],
        ),
        ("[limits]\nmax_qps = 1", 2, &["limit `max_qps`", "`max_qp`"]),
        (
            "[limits]\nmax_sge = 33",
            2,
            &["`max_sge` is 33", "from 1 to 32"],
        ),
        ("[limits]\nmax_sge = 1\nmax_sge = 2", 3, &["duplicate"]),
        ("[guest.g]\nworkers = 1", 2, &["`workers`", "`disable`"]),
        ("[guest.g.1]", 1, &["`1`"]),
        ("\n\n[guest.h]", 3, &["`h`", "one of `g`"]),
        ("[guest.'g.01']", 1, &["`g.01`", "one of `g`"]),
        ("ports = 1\r\nports 2", 2, &["`=`"]),
        ("disable = [\"a\\nb\"]", 1, &["capability `a b`"]),
    ];
    let folder = Folder::new();
    for (text, line, expected) in cases {
        fs::write(folder.path("c.toml"), text).unwrap();
        let error = folder.refusal("--socket-path g.sock --config c.toml");
        assert_mentions(&error, &[&format!("c.toml:{line}: ")]);
        assert_mentions(&error, expected);
        assert!(!folder.path("g.sock").exists());
    }
    fs::write(folder.path("c.toml"), b"\n# caf\xe9").unwrap();
    assert_mentions(&folder.refusal("--config c.toml"), &["c.toml:2: ", "UTF-8"]);
}

#[test]
fn utf_16_without_its_mark_is_refused_with_the_cause() {
    let folder = Folder::new();
    let bytes = example().encode_utf16().flat_map(u16::to_le_bytes);
    fs::write(folder.path("c.toml"), bytes.collect::<Vec<_>>()).unwrap();
    let line = folder.refusal("--config c.toml");
    assert_mentions(&line, &["c.toml:1: ", "byte order mark", "as UTF-8"]);
}

#[test]
fn the_last_of_a_hundred_thousand_sections_applies() {
    let section = |slot| format!("[guest.'g.{slot}']\nports = 2\n");
    let daemon = Daemon::configured(&(0..100_000).rev().map(section).collect::<String>());
    assert_eq!(daemon.guest().info().ports, 2);
}

#[test]
fn a_file_may_reach_its_limits_and_is_told_the_cure_beyond_them() {
    let rules = |count| format!("faults = [{}]", "\n'action=drop',".repeat(count));
    let comment = |bytes| "#".repeat(bytes);
    let folder = Folder::new();
    let words = "--socket-path g.sock --config c.toml";
    for (most, beyond, expected) in [
        (comment(4 << 20), comment((4 << 20) + 1), ["4 MiB", "share"]),
        (rules(1024), rules(1025), ["c.toml:1026: ", "from the list"]),
    ] {
        fs::write(folder.path("c.toml"), beyond).unwrap();
        assert_mentions(&folder.refusal(words), &expected);
        fs::write(folder.path("c.toml"), most).unwrap();
        folder.serve(words).guest();
    }
    let line = folder.refusal(&format!("{words} --fault action=drop"));
    assert_mentions(&line, &["1024", "--fault"]);
}

#[test]
fn the_profile_comes_from_a_guests_section_then_the_flag_then_the_top_of_the_file() {
    let sections = "control = 'control'\nguest.'g.1'.profile = 'connectx'\n";
    for (top, flag, expected) in [
        ("", "", "connectx"),
        ("profile = 'strict'", "", "strict"),
        ("profile = 'ConnectX'", " --profile strict", "strict"),
    ] {
        let folder = Folder::new();
        fs::write(folder.path("vrdma.toml"), format!("{sections}{top}")).unwrap();
        let daemon = folder.serve(&format!("--socket-path g.sock --config vrdma.toml{flag}"));
        let guests = [daemon.guest(), daemon.guest()];
        assert_eq!(guests[0].info().profile == 0, expected == "strict");
        let status = daemon.json("status");
        assert_eq!(status["guests"][0]["profile"], expected);
        assert_eq!(status["guests"][1]["profile"], "connectx");
        assert_mentions(&daemon.ask("status"), &[&format!("profile {expected}")]);
    }
    let folder = Folder::new();
    fs::write(folder.path("vrdma.toml"), "\nprofile = 'mlx5'").unwrap();
    let line = folder.refusal("--socket-path g.sock --config vrdma.toml");
    assert_mentions(&line, &["vrdma.toml:2", "`mlx5`", "connectx, strict"]);
}
